// The owner's pages in Chromium, at a phone's size. The argument names one of the stories below.
import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, look, origin, password, withPage } from "./support.mjs";

const client = await connect();
const result = (name, args) => client.callTool({ name, arguments: args });
const facts = async (name, args) => (await result(name, args)).structuredContent;
const start = async (command, sandbox) => (await facts("run_command", { command, sandbox, wait_seconds: 0 })).job;
const status = async (job) => (await facts("read_job", { job, wait_seconds: 0 })).status;

function owner(page) {
  const link = (name, within = page) => within.getByRole("link", { name });
  const button = (name) => page.getByRole("button", { name, exact: true });
  return {
    link,
    button,
    part: (name) => page.getByRole("region", { name, exact: true }),
    row: (hasText) => page.getByRole("listitem").filter({ hasText }),
    sees: (text) => page.getByText(text).first().waitFor(),
    open: (name) => link(name, page.getByRole("navigation")).click(),
    async signIn(path) {
      if (path) await page.goto(origin + path);
      await page.getByLabel("Admin password").fill(password);
      await button("Sign in").click();
      await page.getByRole("navigation").waitFor();
    },
    async tapTwice(target, pause) {
      await target.click({ trial: true });
      const { x, y, width, height } = await target.boundingBox();
      await page.mouse.click(x + width / 2, y + height / 2);
      await sleep(pause);
      await page.mouse.click(x + width / 2, y + height / 2);
    },
  };
}

const stories = {
  async work(page) {
    const { link, button, part, row, sees, open, signIn } = owner(page);
    await facts("sandbox_create", { name: "experiment" });
    await result("write_file", { sandbox: "experiment", path: "Überschrift.md", content: "x" });
    await facts("run_command", { sandbox: "experiment", command: 'echo "<img src=x onerror=alert(1)> is missing" >&2; exit 2' });
    await start("echo one; until [ -e go ]; do sleep 0.1; done; echo two; until [ -e end ]; do sleep 0.1; done; exit 3");
    const showsTheTagAsText = async () => {
      await sees("<img src=x onerror=alert(1)>");
      assert.equal(await page.locator("img").count(), 0);
    };
    await signIn("/admin/");
    assert.match(await part("Needs you").innerText(), /Nothing\.$/);
    assert.match(await part("Recent failures").innerText(), /Exit code 2/);
    await showsTheTagAsText();
    await look(page, "overview");

    await link("Runs a command", part("Running")).click();
    await part("Output").getByText("one").waitFor();
    await result("write_file", { path: "go", content: "" });
    await part("Output").getByText("one\ntwo").waitFor();
    await look(page, "job");
    await result("write_file", { path: "end", content: "" });
    await sees("Exit code 3");
    assert.equal(await link("Stop…").count(), 0);

    await open("Activity");
    await showsTheTagAsText();
    await look(page, "activity");
    const time = page.locator("time").first();
    const local = new Date(await time.getAttribute("datetime")).toLocaleTimeString("de", { timeZone: "Asia/Kolkata", timeStyle: "short" });
    assert.ok((await time.innerText()).endsWith(local.replace(/^0/, "")), await time.innerText());
    await button("Failures").click();
    await page.waitForURL(/failures/);
    assert.equal(await row("").count(), 2);
    await page.getByRole("searchbox").fill("echo “<IMG");
    await page.keyboard.press("Enter");
    await page.waitForURL(/IMG/);
    await link("Ran a command").click();
    assert.match(await part("Standard error").innerText(), /<img src=x onerror=alert\(1\)> is missing/);
    await showsTheTagAsText();

    await open("Activity");
    await page.getByText("Time, client and sandbox").click();
    await page.getByLabel("Sandbox").selectOption("experiment");
    await page.getByLabel("Period").selectOption("An hour");
    await page.getByLabel("Client").selectOption({ index: 1 });
    await button("Apply").click();
    await page.waitForURL(/sandbox=experiment/);
    assert.equal(await row("").count(), 3);
    await look(page, "filters");
    await page.getByLabel("Until").fill("2020-01-01T10:00");
    await button("Apply").click();
    await sees("Nothing matches.");

    await link("Raw trail", page.getByRole("contentinfo")).click();
    await showsTheTagAsText();
    await look(page, "audit");
    await page.getByRole("searchbox").fill("exit_code 2");
    await button("Search").click();
    await page.waitForURL(/q=/);
    assert.equal(await row("").count(), 1);
  },

  async switches(page) {
    const { link, button, row, sees, open, signIn, tapTwice } = owner(page);
    await facts("sandbox_create", { name: "experiment" });
    await facts("sandbox_snapshot", { sandbox: "experiment", name: "before" });
    await result("write_file", { path: "report.txt", content: "x" });
    const { url } = await facts("share", { path: "report.txt" });
    const jobs = [await start("sleep 601"), await start("sleep 602"), await start("sleep 603", "experiment")];
    await signIn("/admin");

    await tapTwice(link("Stop…", row("sleep 601")), 300);
    await sees("Stop this job?");
    await look(page, "question");
    await tapTwice(button("Stop the job"), 30);
    await sees("Stopped by you");
    await sees(/The job (was stopped|had ended already)/);
    await page.reload();
    assert.equal(await page.locator("p.said:visible").count(), 0);
    assert.deepEqual(await Promise.all(jobs.map(status)), ["killed", "running", "running"]);

    await open("Sandboxes");
    assert.match(await row("experiment").innerText(), /Running.*1 running.*of 8192 MB, a soft limit.*before/s);
    await look(page, "sandboxes");
    await link("Stop…").click();
    await button("Stop the sandbox").click();
    await sees("Its files are kept.");

    await tapTwice(button("Pause"), 700);
    await sees("Agent access is paused");
    assert.match((await result("run_command", { command: "true" })).content[0].text, /paused all agent access/);
    await look(page, "paused");
    await link("Resume…").click();
    await button("Resume").click();
    await sees("Agent access is on again");
    assert.deepEqual(await Promise.all(jobs.map(status)), ["killed", "killed", "killed"]);

    await open("Links");
    await look(page, "links");
    await link("Revoke…", row("report.txt")).click();
    // The sign-in ends while the question is open.
    await page.context().clearCookies();
    await button("Revoke the link").click();
    await sees("You were signed out, so nothing was done.");
    await page.getByLabel("Admin password").fill("wrong");
    await button("Sign in").click();
    await sees("The password is wrong.");
    await page.goto(page.url());
    await signIn();
    assert.equal((await fetch(url)).status, 200);
    await button("Revoke the link").click();
    await sees("No link is open.");
    assert.equal((await fetch(url)).status, 404);

    // By keyboard alone.
    await page.goto(`${origin}/admin/sandboxes`);
    for (const key of ["Tab", "Enter", "Tab", "Tab", "Enter"]) await page.keyboard.press(key);
    await sees("its 1 snapshot and its links go for good");
    await button("Delete the sandbox").click({ trial: true });
    await button("Delete the sandbox").press("Enter");
    await sees("The sandbox experiment was deleted.");
    assert.deepEqual((await facts("sandbox_list", {})).sandboxes, []);

    await page.goto(`${origin}/admin/nothing`);
    await sees("There is no such page.");
    await open("Overview");
    await sees("Latest work");
    await page.context().clearCookies();
    await sees("Sign in as the owner");
  },

  async clients(page) {
    const { link, button, part, row, sees, signIn } = owner(page);
    const [job, deploy] = [await start("sleep 604"), await facts("prod_deploy", { project: "app" })];
    await facts("run_command", { command: "sleep 605 &" });
    await signIn("/admin/clients");
    assert.match(await row("Change production").innerText(), /Last call\s+\d/);
    await look(page, "clients");
    await link("Narrow permissions…").click();
    await page.getByRole("checkbox", { name: /^Use sandboxes/ }).uncheck();
    await sees("It has this anyway, as a part of “Use the workspace”.");
    await page.getByRole("checkbox", { name: /^Change production/ }).uncheck();
    assert.ok(await page.getByText("as a part of “Change production”").isHidden());
    await look(page, "narrow");
    await button("Keep only these").click();
    await sees("may now");
    await assert.rejects(result("prod_restart", { project: "app" }), /prod:write/);
    assert.equal((await facts("prod_job", { job: deploy.job, wait_seconds: 0 })).status, "pending_approval");
    assert.equal(await status(job), "running");

    await link("Revoke…").click();
    await sees("Also stop its 2 jobs, and withdraw its 1 request");
    await look(page, "revoke");
    await button("Revoke").click();
    await sees("Stopped: 2 jobs. Withdrawn: 1 request.");
    await assert.rejects(result("list_directory", {}), /the owner revoked/);
    await link("Remove…").click();
    await button("Remove").click();
    await sees("No client has been authorized.");
    await page.goto(`${origin}/admin`);
    await part("Needs you").getByText("Nothing.").waitFor();
    assert.match(await part("Running").innerText(), /Nothing\.$/);
  },

  async production(page) {
    const { link, part, sees, open, signIn } = owner(page);
    const touch = (name) => writeFileSync(join(process.env.ROOT, name), "");
    await signIn("/admin");
    const call = facts("prod_deploy", { project: "app" });
    await link("Deploy of app on prod", part("Running")).click();
    await page.locator("#status", { hasText: "Running" }).waitFor();
    touch("go");
    const deploy = await call;
    await sees("It went live.");
    assert.match(await part("Log").innerText(), /health check passed/);
    await look(page, "deploy");

    await open("Production");
    await sees("Healthy");
    assert.match(await part("app on prod").innerText(), new RegExp(`${deploy.revision.slice(0, 8)} Release slow.*Deploy of main.*Succeeded`, "s"));
    await look(page, "production");
    writeFileSync(join(process.env.ROOT, "public/live"), "unhealthy\n");
    await open("Overview");
    await part("Needs you").getByText("app on prod fails its health check").waitFor();

    touch("stop-sshd");
    while (!existsSync(join(process.env.ROOT, "stopped"))) await sleep(50);
    await part("Needs you").getByText("prod does not answer").waitFor();
    assert.match(await part("Live").innerText(), /What is live is not known/);
    await look(page, "down");
    await open("Production");
    await part("As this server last saw them on prod").getByText("Succeeded").waitFor();
    await page.goto(`${origin}/admin/jobs/${deploy.job}`);
    await sees("cannot be reached");
    assert.doesNotMatch(await page.innerText("main"), /Nothing was sent/);
    await part("As this server last saw it").getByText("Succeeded").waitFor();
    touch("start-sshd");
    await sees("It went live.");
  },

  async upload(page) {
    const { button, sees, tapTwice } = owner(page);
    await result("write_file", { path: "data.csv", content: "old" });
    await page.goto((await facts("share", { path: "data.csv", upload: true })).url);
    await sees("There is a file of that name already, of 3 bytes.");
    await look(page, "replace");
    const buffer = Buffer.alloc(3_000_000);
    await page.getByLabel("File").setInputFiles({ name: "new.csv", mimeType: "text/csv", buffer });
    let uploads = 0;
    page.on("request", (request) => (uploads += request.method() === "PUT"));
    await button("Upload").click();
    await page.getByLabel("Replace it").check();
    const devtools = await page.context().newCDPSession(page);
    await devtools.send("Network.emulateNetworkConditions", { offline: false, latency: 0, downloadThroughput: -1, uploadThroughput: 1e6 });
    await tapTwice(button("Upload"), 100);
    await page.waitForFunction(() => document.querySelector("progress:not([hidden])")?.value > 0);
    await sees("Uploaded 3000000 bytes");
    assert.equal(uploads, 1);

    await page.goto((await facts("share", { path: "late.csv", upload: true })).url);
    await result("write_file", { path: "late.csv", content: "mine" });
    await page.getByLabel("File").setInputFiles({ name: "new.csv", mimeType: "text/csv", buffer: Buffer.from("theirs") });
    await button("Upload").click();
    await sees("There is a file of that name already, of 4 bytes.");
    await page.getByLabel("Replace it").check();
    await button("Upload").click();
    await sees("Uploaded 6 bytes");
  },
};

await withPage(stories[process.argv[2]], { locale: "de", timezoneId: "Asia/Kolkata" });
await client.close();
