// An agent at work in the sandbox `app`, through the official client.
import assert from "node:assert/strict";
import { connect } from "./support.mjs";

export const client = await connect();

export async function call(name, args) {
  const result = await client.callTool({ name, arguments: name === "read_job" ? args : { sandbox: "app", ...args } });
  assert.equal(result.isError, false, JSON.stringify(result).slice(0, 5000));
  return result;
}

/** Waits for a job to end well, or to print `wait_for`, however busy the machine is. */
async function follow(job, wait_for) {
  for (let tries = 0; job.status === "running" && !job.matched && tries < 6; tries++) {
    job = (await call("read_job", { job: job.job, wait_for })).structuredContent;
  }
  assert.ok(wait_for ? job.matched : job.exit_code === 0, JSON.stringify(job));
  return job;
}

export async function create(args = {}, files = {}) {
  const first = Object.entries(files).map(([path, content]) => ({ path, content }));
  const result = await client.callTool({ name: "sandbox_create", arguments: { name: "app", files: first, ...args } });
  assert.equal(result.isError, false, JSON.stringify(result));
  const job = result.structuredContent.note.match(/job=(\S+)\./)?.[1];
  if (job) await follow({ job, status: "running" });
}

export const run = async (command, wait_for) => follow((await call("run_command", { command, wait_for })).structuredContent, wait_for);

export const install = async (...packages) => follow((await call("run_code", { language: "python", code: "", packages })).structuredContent);

/** A new project, unchanged, with the user `admin`. */
export async function startDjango() {
  await create();
  await install("django==5.2.*");
  await run(`django-admin startproject site1 . && python3 manage.py migrate &&
    DJANGO_SUPERUSER_PASSWORD=tulip-42 python3 manage.py createsuperuser --noinput --username admin --email a@example.com`);
  await run("python3 manage.py runserver", "Quit the server");
}
