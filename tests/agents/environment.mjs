// Where the agent programs run: against the scripted model, with a scratch home and a dummy key.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { networkInterfaces } from "node:os";
import { dirname, join } from "node:path";
import { promisify } from "node:util";
import { startModel } from "./model.mjs";

assert.deepEqual(Object.keys(networkInterfaces()), ["lo"], "Run this in a network namespace with loopback alone");

export const { HOME: home, SERVER_URL: origin } = process.env;
export const model = await startModel();
const here = import.meta.dirname;

const bin = join(home, "bin");
mkdirSync(bin);
// Claude Code's install script would make its link, and is not run.
symlinkSync(join(here, `node_modules/@anthropic-ai/claude-code-linux-${process.arch}/claude`), join(bin, "claude"));

export const env = {
  HOME: home,
  PATH: [bin, join(here, "bin"), join(here, "node_modules/.bin"), dirname(process.execPath), "/usr/bin", "/bin"].join(":"),
  TERM: "xterm-256color",
  DISPLAY: ":0",
  BROWSER: "xdg-open",
  PASSWORD: process.env.PASSWORD,
  ANTHROPIC_API_KEY: "dummy",
  ANTHROPIC_BASE_URL: model.url,
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
  OPENAI_API_KEY: "dummy",
  GEMINI_API_KEY: "dummy",
  GOOGLE_GEMINI_BASE_URL: model.url,
  GEMINI_CLI_TRUST_WORKSPACE: "true",
};

export function folder(name) {
  mkdirSync(join(home, name), { recursive: true });
  return join(home, name);
}

/** Returns what a command line printed. */
export async function shell(command, cwd = folder("project")) {
  const running = promisify(execFile)("bash", ["--norc", "-c", command], { env, cwd, timeout: 100_000 });
  running.child.stdin.end();
  return (await running).stdout;
}

export function writeSettings(directory, file, text) {
  writeFileSync(join(folder(directory), file), text);
}
