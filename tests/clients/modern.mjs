// The official TypeScript client, version 2, in the 2026 era, with progress.
import assert from "node:assert/strict";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { signIn } from "./support.mjs";

const newClient = () => new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: "auto" } });
const { client } = await signIn(newClient, StreamableHTTPClientTransport);
assert.equal(client.getNegotiatedProtocolVersion(), "2026-07-28");
assert.equal((await client.listTools()).tools[0].name, "run_command");
let progress = 0;
const call = { name: "run_command", arguments: { command: "sleep 2; echo modern" } };
const result = await client.callTool(call, { onprogress: () => progress++ });
assert.ok(progress > 0);
await client.close();
console.log(result.structuredContent.stdout);
