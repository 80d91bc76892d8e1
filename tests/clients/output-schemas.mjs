// The official client checks each result against its tool's outputSchema. This gets one of every shape.
import assert from "node:assert/strict";
import { connect } from "./support.mjs";

const client = await connect();
const declared = (await client.listTools()).tools.filter((tool) => tool.outputSchema);
const seen = new Map(declared.map((tool) => [tool.name, new Set()]));

async function call(name, args) {
  const facts = (await client.callTool({ name, arguments: args })).structuredContent;
  for (const field of Object.keys(facts)) seen.get(name).add(field);
  return facts;
}

await call("run_command", { command: "seq 100000" });
const { job } = await call("run_command", { command: "echo ready; sleep 600", wait_for: "ready" });
await call("control_job", { job, signal: "KILL" });
await call("read_job", { job, cursor: "0" });
await call("read_job", {});

const deploy = await call("prod_deploy", { project: "app" });
await call("prod_job", { job: deploy.job, wait_seconds: 0 });
assert.match((await call("prod_deploy", { project: "none" })).error, /none/);

// A field that no result has is a mistake in the schema.
const fields = new Set([...seen.values()].flatMap((each) => [...each]));
for (const { name, outputSchema } of declared) {
  assert.ok(seen.get(name).size > 0, `${name} was not called`);
  for (const field of Object.keys(outputSchema.properties)) assert.ok(fields.has(field), `${name}: ${field}`);
}
await client.close();
console.log(declared.map((tool) => tool.name).join(" "));
