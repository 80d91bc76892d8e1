// With the official client: a React app from the template, seen in the sandbox's browser and in a person's.
import assert from "node:assert/strict";
import { connect, look, withPage } from "./support.mjs";

const client = await connect();
async function call(name, args) {
  const result = await client.callTool({ name, arguments: args });
  assert.equal(result.isError, false, JSON.stringify(result));
  return result;
}
const facts = async (name, args) => (await call(name, args)).structuredContent;

const { note } = await facts("sandbox_create", { name: "app", template: "react" });
const waiting = note.match(/job=(\S+)\./)?.[1];
if (waiting) assert.equal((await facts("read_job", { job: waiting })).exit_code, 0);
const [, command, wait_for, url] = note.match(/command="(.*?)", wait_for="(.*?)".*url=(\S+)\./);
assert.equal((await facts("run_command", { sandbox: "app", command, wait_for })).matched, true);

const browse = async () => (await call("sandbox_browse", { sandbox: "app", url, wait_seconds: 3 })).content;
const edit = (old, text) => call("edit_file", { sandbox: "app", path: "src/App.jsx", edits: [{ old, new: text }] });
const before = await browse();
assert.match(before[0].text, /Title: App\n.*\nConsole errors: none\nText:\nHello from React/);
await edit("Hello from React", "Edited");
const after = await browse();
assert.match(after[0].text, /Text:\nEdited/);
assert.equal(after[1].mimeType, "image/png");
assert.notEqual(after[1].data, before[1].data);

await withPage(async (page) => {
  const preview = await facts("share", { sandbox: "app", port: Number(new URL(url).port) });
  await page.goto(preview.url);
  await page.getByRole("heading", { name: "Edited" }).waitFor();

  await page.goto((await facts("share", { sandbox: "app", path: "from-user.txt", upload: true })).url);
  await look(page, "upload");
  await page.getByLabel("File").setInputFiles({ name: "a.txt", mimeType: "text/plain", buffer: Buffer.from("hi") });
  await page.getByRole("button", { name: "Upload" }).click();
  await page.getByText("Uploaded 2 bytes").waitFor();
});
assert.equal((await call("read_file", { sandbox: "app", path: "from-user.txt" })).content[0].text, "hi");

const code = 'import QRCode from "qrcode"; await QRCode.toFile("qr.png", "hello"); console.log(typeof require("qrcode"));';
const qr = await call("run_code", { code, packages: ["qrcode@1"] });
assert.equal(qr.structuredContent.stdout, "object\n");
const png = Buffer.from(qr.content.find((block) => block.type === "image").data, "base64");
assert.equal(png.toString("latin1", 1, 4), "PNG");
assert.deepEqual(Buffer.from(await (await fetch(qr.structuredContent.files[0].url)).arrayBuffer()), png);

const read = async (uri) => JSON.parse((await client.readResource({ uri })).contents[0].text);
assert.deepEqual((await read("sandbox://list")).sandboxes.map(({ name }) => name), ["app"]);
assert.match((await read("sandbox://app/status")).recent_output, /ready in/);
assert.equal((await client.listResourceTemplates()).resourceTemplates[0].uriTemplate, "sandbox://{name}/status");
assert.deepEqual((await client.listPrompts()).prompts.map(({ name }) => name), ["coding-workflow", "web-research", "test-matrix"]);
const { messages } = await client.getPrompt({ name: "web-research", arguments: { topic: "tides" } });
assert.match(messages[0].content.text, /topic: tides$/);
await assert.rejects(client.getPrompt({ name: "test-matrix", arguments: {} }), /`repo_url` is missing/);
await client.close();
