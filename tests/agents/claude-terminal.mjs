// Claude Code's terminal waits for a long command and for an approval, and wakes the model with each result.
import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { env, folder, home, model } from "./environment.mjs";
import { claude } from "./programs.mjs";
import { openTerminal, until } from "./terminal.mjs";

await claude.connect();
const deploy = { tool: "prod_deploy", args: { project: "app" } };

// With nobody to ask, it refuses to deploy.
model.steps = [deploy];
await claude.prompt();
assert.match(model.results[0].text, /requires permission/);

const file = join(home, ".claude.json");
const answered = {
  hasCompletedOnboarding: true,
  customApiKeyResponses: { approved: ["dummy"] },
  projects: { [folder("project")]: { hasTrustDialogAccepted: true } },
};
writeFileSync(file, JSON.stringify({ ...JSON.parse(readFileSync(file, "utf8")), ...answered }));
// It defers tools by itself only when it talks to its maker's API.
env.ENABLE_TOOL_SEARCH = "true";

const latest = () => JSON.stringify(model.requests.at(-1)?.messages ?? []);
const isSent = (pattern) =>
  until(
    () => pattern.test(latest()),
    () => `${pattern} in ${latest().slice(-3000)}`,
  );

model.requests = [];
model.steps = [{ tool: "run_command", args: { command: "until [ -e go ]; do sleep 0.1; done; echo answer-$((6 * 7))" } }];
const terminal = openTerminal("claude --permission-mode default --allowedTools mcp__sandbox");
await terminal.shows("for shortcuts");
await terminal.enter("Build it");
await terminal.shows("Finished.");
const loaded = model.requests[0].tools.map((tool) => tool.name).filter((name) => name.startsWith("mcp__"));
assert.deepEqual(loaded, ["mcp__sandbox__run_command"]);
assert.match(model.results[0].text, /moved to the background/);
writeFileSync(join(home, "../workspace/go"), "");
await isSent(/answer-42/);

model.steps.push(deploy);
await terminal.enter("Ship it");
await terminal.shows("Do you want to proceed");
await terminal.press("\r");
await terminal.shows("Open in browser");
await terminal.press("\r");
await until(
  () => existsSync(join(home, "opened")),
  () => "the browser opens",
);
assert.match(readFileSync(join(home, "opened"), "utf8"), /\/admin\/approve\/prod\/app-/);
await terminal.shows("I'm done, continue");
await terminal.press("\r");
await until(
  () => /moved to the background/.test(model.results[1]?.text),
  () => `a second task in ${latest().slice(-3000)}`,
);
writeFileSync(join(home, "approve-now"), "");
await isSent(/status\W+succeeded/);
await terminal.close();
