// Codex's default model writes JavaScript. It is shown the output schema, and gets both structure and images.
import assert from "node:assert/strict";
import { model } from "./environment.mjs";
import { drawing, png } from "./image.mjs";
import { codex } from "./programs.mjs";

await codex.connect();
model.steps = [
  `text(ALL_TOOLS.find((tool) => tool.name.endsWith("sandbox__run_command")).description)`,
  `text((await tools.mcp__sandbox__run_command({ command: "echo answer-$((6 * 7))" })).structuredContent.stdout)`,
  `const made = await tools.mcp__sandbox__run_code(${JSON.stringify(drawing)});
   text(made.structuredContent.files[0].path);
   image(made.content.at(-1));`,
].map((javascript) => ({ javascript }));
await codex.prompt("");

const [declaration, command, code] = model.results;
assert.match(declaration.text, /stdout\?: string/);
assert.match(command.text, /\nanswer-42\n$/);
assert.match(code.text, /a\.png/);
assert.deepEqual(code.images, [png]);
