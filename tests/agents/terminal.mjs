// Types into a program on a real terminal, and reads its screen.
import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import xterm from "@xterm/headless";
import { env, folder } from "./environment.mjs";

/** `describe` says what was waited for, and what there was instead. */
export async function until(condition, describe) {
  for (const deadline = Date.now() + 60_000; !condition(); await sleep(100)) {
    if (Date.now() > deadline) throw new Error(`Never happened: ${describe()}`);
  }
}

export function openTerminal(command) {
  const emulator = new xterm.Terminal({ cols: 200, rows: 50, allowProposedApi: true });
  const line = `stty cols ${emulator.cols} rows ${emulator.rows}; exec ${command}`;
  const child = spawn("script", ["-qec", line, "/dev/null"], { env, cwd: folder("project") });
  child.stdout.on("data", (bytes) => emulator.write(bytes));
  const closed = new Promise((resolve) => child.on("close", resolve));
  process.on("exit", () => child.kill());

  function screen() {
    const { active } = emulator.buffer;
    return Array.from({ length: active.length }, (_, row) => active.getLine(row).translateToString(true)).join("\n");
  }
  const terminal = {
    shows: (text) =>
      until(
        () => screen().includes(text),
        () => `"${text}" in:\n${screen()}`,
      ),
    async press(keys) {
      // Keys that follow each other at once count as pasted, and a new dialog ignores the first ones.
      await sleep(1000);
      child.stdin.write(keys);
    },
    async enter(text) {
      await terminal.press(text);
      await terminal.shows(text);
      await terminal.press("\r");
    },
    close() {
      child.kill();
      return closed;
    },
  };
  return terminal;
}
