// The owner looks at what the agent does, stops a job, searches the trail, pauses, and revokes.
import assert from "node:assert/strict";
import { connect, look, origin, password, withPage } from "./support.mjs";

const client = await connect();
const result = (name, args) => client.callTool({ name, arguments: args });
const facts = async (name, args) => (await result(name, args)).structuredContent;
const start = async (command, sandbox) => (await facts("run_command", { command, sandbox, wait_seconds: 0 })).job;
const status = async (job) => (await facts("read_job", { job, wait_seconds: 0 })).status;

await facts("sandbox_create", { name: "experiment" });
const jobs = [await start("sleep 601 # <img src=x onerror=alert(1)>"), await start("sleep 602"), await start("sleep 603", "experiment")];
const deploy = await facts("prod_deploy", { project: "app" });

await withPage(async (page) => {
  const part = (name) => page.getByRole("region", { name });
  await page.goto(`${origin}/admin`);
  await page.getByLabel("Admin password").fill(password);
  await page.getByRole("button", { name: "Sign in" }).click();
  await part("Waiting for approval").getByRole("link", { name: deploy.job }).waitFor();
  assert.match(await part("Gateways").innerText(), /prod\nReachable/);
  assert.match(await part("Sandboxes").innerText(), /experiment\nmedium · network none · 1 running/);
  assert.match(await part("Clients").innerText(), /host sandbox git github prod:read prod:write/);
  assert.equal(await page.locator("img").count(), 0);
  await look(page, "console");

  await part("Running jobs").locator(".row", { hasText: "<img src=x" }).getByRole("button", { name: "Stop" }).click();
  await page.getByText("sleep 601").waitFor({ state: "detached" });
  assert.deepEqual(await Promise.all(jobs.map(status)), ["killed", "running", "running"]);

  await page.getByRole("link", { name: "Audit" }).click();
  await look(page, "audit");
  await page.getByRole("searchbox").fill("<IMG");
  await page.getByRole("button", { name: "Search" }).click();
  await page.waitForURL(/q=/);
  assert.equal(await page.getByText("onerror=alert(1)").count(), 1);
  assert.equal((await page.getByText("sleep 602").count()) + (await page.locator("img").count()), 0);

  await page.getByRole("link", { name: "Overview" }).click();
  await page.getByRole("button", { name: "Pause" }).click();
  await page.getByText("Agent access is paused").waitFor();
  await look(page, "paused");
  assert.match((await result("run_command", { command: "true" })).content[0].text, /paused all agent access/);
  await page.getByRole("button", { name: "Resume" }).click();
  await page.getByText("Agent access is on").waitFor();
  assert.deepEqual(await Promise.all(jobs.map(status)), ["killed", "killed", "killed"]);

  await part("Clients").getByRole("button", { name: "Revoke" }).click();
  await part("Clients").getByText("no access").waitFor();
  await assert.rejects(result("list_directory", {}), /the owner revoked/);
});
