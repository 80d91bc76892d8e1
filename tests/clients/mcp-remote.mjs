// mcp-remote as a desktop app would start it: given only the URL, it signs in and relays stdio.
import { fileURLToPath } from "node:url";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { consent, mcpUrl } from "./support.mjs";

const transport = new StdioClientTransport({
  command: process.execPath,
  args: [fileURLToPath(new URL("node_modules/.bin/mcp-remote", import.meta.url)), mcpUrl.href, process.env.FREE_PORT],
  // With no PATH, it cannot open a browser of its own.
  env: { HOME: process.env.HOME, PATH: "", BROWSER: "none" },
  stderr: "pipe",
});
let printed = "";
let signingIn;
transport.stderr.on("data", (chunk) => {
  process.stderr.write(chunk);
  printed += chunk;
  const url = printed.match(/(http\S+\/authorize\?\S+)\s/)?.[1];
  if (url) signingIn ??= consent(url);
});
const client = new Client({ name: "test", version: "1" });
await client.connect(transport);
await signingIn;
const result = await client.callTool({ name: "run_command", arguments: { command: "echo remote" } });
await client.close();
console.log(result.structuredContent.stdout);
