// One agent program signs in, outlives its access token, runs a command, sees two images, and deploys.
// The programs exit with 0 after a failed call, so all is judged by what the model was sent.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { model } from "./environment.mjs";
import { drawing, png } from "./image.mjs";
import * as programs from "./programs.mjs";

const program = programs[process.argv[2]];
await program.connect();
await sleep(Number(process.argv[3]) * 1000);

model.steps = [
  { tool: "run_command", args: { command: `echo ${png} | base64 -d >b.png; echo answer-$((6 * 7))` } },
  { tool: "read_file", args: { path: "b.png" } },
  { tool: "run_code", args: drawing },
  { tool: "prod_deploy", args: { project: "app" } },
];
await program.prompt();

assert.match(JSON.stringify(model.requests[0]), /on another machine, a Linux host/);
const [command, file, code, deploy] = model.results;
assert.match(command.text, /answer-42/);
assert.deepEqual(file.images, [png], file.text);
assert.deepEqual(code.images, [png], code.text);
assert.match(code.text, /\/share\//);
assert.match(deploy.text, /status\W+succeeded/);
