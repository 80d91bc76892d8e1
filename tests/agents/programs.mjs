// How each agent program is connected, by the manual's commands, and how it is given a prompt.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { folder, model, origin, shell, writeSettings } from "./environment.mjs";
import { openTerminal } from "./terminal.mjs";

const manual = readFileSync(new URL("../../docs/clients.md", import.meta.url), "utf8");

/** Returns the commands in the manual's row for a program, which must name the version that is installed. */
async function documented(title, program) {
  const [, version, steps] = manual.match(new RegExp(`^\\| ${title} ([\\d.]+) \\| (.*) \\| Run`, "m"));
  assert.ok((await shell(`${program} --version`)).split(/\s/).includes(version), `${title} is not ${version}`);
  return [...steps.matchAll(/`(.*?)`/g)].map(([, command]) => command.replace("URL", `${origin}/mcp`));
}

// The server is added in one folder and used in another.
const elsewhere = folder("elsewhere");

export const claude = {
  async connect() {
    const [add, signIn] = await documented("Claude Code", "claude");
    await shell(add, elsewhere);
    await openTerminal(signIn).shows("Authenticated");
  },
  prompt: () => shell("claude -p Work --allowedTools mcp__sandbox"),
};

export const codex = {
  async connect() {
    const settings = `model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
model_providers.scripted = { name = "Scripted", base_url = "${model.url}/v1", wire_api = "responses", env_key = "OPENAI_API_KEY" }
`;
    writeSettings(".codex", "config.toml", settings);
    const [add] = await documented("Codex", "codex");
    assert.match(await shell(add, elsewhere), /Successfully logged in/);
  },
  // That model calls tools itself. The default one calls them from JavaScript.
  prompt: (options = "--model gpt-5.5") =>
    shell(`codex exec --skip-git-repo-check -c 'mcp_servers.sandbox.default_tools_approval_mode="approve"' ${options} Work`),
};

export const gemini = {
  async connect() {
    const settings = {
      security: { auth: { selectedType: "gemini-api-key" } },
      privacy: { usageStatisticsEnabled: false },
      general: { enableAutoUpdate: false, enableAutoUpdateNotification: false },
    };
    writeSettings(".gemini", "settings.json", JSON.stringify(settings));
    const [add, signIn] = await documented("Gemini CLI", "gemini");
    await shell(`GEMINI_CLI_TRUST_WORKSPACE=false ${add} --trust`, elsewhere);
    const terminal = openTerminal("gemini");
    await terminal.shows("Type your message");
    await terminal.enter(signIn);
    await terminal.shows("Do you want to continue");
    await terminal.press("\r");
    await terminal.shows("Successfully authenticated");
    await terminal.close();
  },
  prompt: () => shell("gemini --model gemini-2.5-pro --prompt Work"),
};
