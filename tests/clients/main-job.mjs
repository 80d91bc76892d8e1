// The whole job, with the official TypeScript client: sign in, write, run, push, deploy, inspect.
import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { signIn } from "./support.mjs";

const newClient = () => new Client({ name: "test", version: "1" });
const { client, saved } = await signIn(newClient, StreamableHTTPClientTransport);
assert.equal(saved.tokens.scope, "host sandbox prod:read prod:write");

async function call(name, args) {
  const result = await client.callTool({ name, arguments: args });
  assert.equal(result.isError, false, JSON.stringify(result));
  return result.structuredContent ?? result.content[0].text;
}

async function sh(command) {
  const { exit_code, stdout, stderr } = await call("run_command", { command });
  assert.equal(exit_code, 0, stderr);
  return stdout.trim();
}

await sh(`git clone -q ${process.env.REPOSITORY} app`);
await call("write_file", { path: "app/build.sh", content: 'echo "answer-$((6 * 7))" >version\n' });
await sh("cd app && bash build.sh");
assert.equal(await call("read_file", { path: "app/version" }), "answer-42\n");
assert.match(await call("list_directory", { path: "app" }), /^file\t\d+\tbuild.sh$/m);
const identity = "-c user.name=agent -c user.email=agent@example.com";
const commit = await sh(`cd app && git add -A && git ${identity} commit -qm Answer && git push -q && git rev-parse HEAD`);
await sh(`test ! -e ${process.env.PRODUCTION_DIR}`);

// An access token that no longer works is renewed by the client itself.
saved.tokens.access_token = "stale";
const deploy = await call("prod_deploy", { project: "app" });
assert.deepEqual([deploy.status, deploy.revision], ["succeeded", commit]);
const status = await call("prod_status", { project: "app" });
assert.deepEqual([status.state, status.live_revision], ["answer-42", commit]);
assert.equal((await call("prod_logs", { project: "app" })).output, `started answer-42 at ${commit}\n`);
await client.close();
console.log(commit);
