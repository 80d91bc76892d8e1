// A loopback stand-in for GitHub: git as git-host.mjs serves it, and the REST API for the repository in $GIT_DIR.
// Every request and reply is checked against GitHub's published OpenAPI description, and against its rules for pace.
// It logs each request to $GIT_DIR/requests, has checks and reviews from $GIT_DIR/world.json, and misbehaves as
// $GIT_DIR/fault says.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import Ajv from "ajv";
import { serveGit } from "./git-host.mjs";

const { GIT_DIR, GITHUB_TOKEN, FREE_PORT } = process.env;
const origin = `http://127.0.0.1:${FREE_PORT}`;
const file = new URL("node_modules/@octokit/openapi/generated/api.github.com.json", import.meta.url);
// Ajv takes `nullable` only beside `type`.
const spec = JSON.parse(readFileSync(file), (_, node) =>
  node?.nullable === true && !node.type ? { anyOf: [{ ...node, nullable: undefined }, { type: "null" }] } : node,
);
const ajv = new Ajv({ strict: false, validateFormats: false, validateSchema: false }).addSchema({ components: spec.components }, "spec");
const follow = (node) => (node?.$ref ? follow(node.$ref.split("/").slice(1).reduce((at, key) => at[key], spec)) : node);
const compiled = new Map();
function validate(schema, value) {
  if (!compiled.has(schema)) compiled.set(schema, ajv.compile(JSON.parse(JSON.stringify(schema).replaceAll('"#/', '"spec#/'))));
  const check = compiled.get(schema);
  assert.ok(check(value), ajv.errorsText(check.errors));
}

const identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"];
const git = (...args) => execFileSync("git", [...identity, ...args], { stdio: "pipe" }).toString().trim();
const tip = (branch) => git("for-each-ref", "--format=%(objectname)", `refs/heads/${branch}`);
const stored = (name) => (existsSync(`${GIT_DIR}/${name}`) ? readFileSync(`${GIT_DIR}/${name}`, "utf8") : undefined);
const world = (name) => JSON.parse(stored("world.json") ?? "{}")[name] ?? [];

const error = (status, message, headers) => [status, { message }, headers];
const forbidden = error(403, "Resource not accessible by personal access token");
const [pulls, comments] = [[], []];
const shown = (pull) => ({
  ...pull,
  html_url: `https://github.example/pull/${pull.number}`,
  head: { ref: pull.branch, sha: tip(pull.branch), repo: { full_name: pull.repository ?? "Owner/Repo" } },
  base: { ref: "main" },
});
const find = (number) => [...pulls, ...world("pulls")].find((pull) => pull.number === Number(number));

/** One page of a list. As on GitHub, the next one's URL names the repository by its number. */
function page(url, items, key, rest = {}) {
  const [size, number] = [Math.min(100, url.searchParams.get("per_page") ?? 30), Number(url.searchParams.get("page") ?? 1)];
  const link = (to, rel) => {
    const query = new URLSearchParams({ ...Object.fromEntries(url.searchParams), page: to });
    return `<${origin}${url.pathname.replace("/repos/owner/repo", "/repositories/7")}?${query}>; rel="${rel}"`;
  };
  const links = [number > 1 && link(number - 1, "prev"), number * size < items.length && link(number + 1, "next")].filter(Boolean);
  const part = items.slice((number - 1) * size, number * size);
  return [200, key ? { total_count: items.length, [key]: part, ...rest } : part, links.length > 0 ? { link: links.join(", ") } : {}];
}

const routes = {
  "GET ": () => [200, { default_branch: "main", allow_merge_commit: true, allow_squash_merge: true, allow_rebase_merge: false }],
  "GET /pulls": ({ url, head, state }) =>
    page(url, pulls.filter((pull) => `owner:${pull.branch}` === head && pull.state === state).toReversed().map(shown)),
  "POST /pulls": (_, { head, title, body }) => {
    if (!tip(head)) return error(422, "Validation Failed");
    pulls.push({ number: pulls.length + 1, state: "open", title, body, branch: head });
    return [201, shown(pulls.at(-1))];
  },
  "GET /pulls/{pull_number}": ({ pull_number: number }) =>
    find(number) ? [200, { ...shown(find(number)), mergeable_state: "clean" }] : error(404, "Not Found"),
  "PATCH /pulls/{pull_number}": ({ pull_number: number }, changes) => [200, shown(Object.assign(find(number), changes))],
  "PUT /pulls/{pull_number}/merge": ({ pull_number: number }, { sha, merge_method: method }, fault) => {
    const pull = find(number);
    assert.ok(sha, "a merge must name its head");
    assert.notEqual(method, "rebase");
    // GitHub says this for a moment after another merge into the same branch.
    if (fault === "base moves" && !pull.wasRefused) {
      pull.wasRefused = true;
      return error(405, "Base branch was modified. Review and try the merge again.");
    }
    // As for a branch that must have a linear history.
    if (method !== "squash" && fault !== "base moves") return error(405, "Merge commits are not allowed on this repository.");
    if (fault === "move" || sha !== tip(pull.branch)) return error(409, "Head branch was modified. Review and try the merge again.");
    const merged = git("commit-tree", "-m", pull.title, "-p", "main", git("merge-tree", "--write-tree", "main", sha));
    git("update-ref", "refs/heads/main", merged);
    appendFileSync(`${GIT_DIR}/merges`, method);
    Object.assign(pull, { state: "closed", merged_at: "2026-01-01T00:00:00Z" });
    return [200, { sha: merged, merged: true }];
  },
  "GET /pulls/{pull_number}/reviews": ({ url }) => page(url, world("reviews")),
  "GET /pulls/{pull_number}/comments": ({ url }) => page(url, world("review_comments")),
  "GET /issues/{issue_number}/comments": ({ url }) => page(url, [...world("comments"), ...comments]),
  "POST /issues/{issue_number}/comments": (_, { body }) => {
    comments.push({ body, user: { login: "agent" }, created_at: "2027-01-01T00:00:00Z" });
    return [201, comments.at(-1)];
  },
  "GET /commits/{ref}/check-runs": ({ url }, _, fault) =>
    fault?.startsWith("fine-grained") ? forbidden : page(url, world("check_runs"), "check_runs"),
  "GET /commits/{ref}/status": ({ url }, _, fault) =>
    fault === "fine-grained, bare" ? forbidden : page(url, world("statuses"), "statuses"),
  "GET /actions/runs": ({ url, head_sha: sha }, _, fault) => {
    assert.ok(sha);
    return fault === "fine-grained, bare" ? forbidden : page(url, world("workflow_runs"), "workflow_runs");
  },
  "GET /actions/runs/{run_id}/jobs": ({ url, run_id: run }) =>
    page(url, world("jobs").filter((job) => job.run_id === Number(run)), "jobs"),
  "GET /actions/jobs/{job_id}/logs": ({ job_id: job }) => [302, undefined, { location: `${origin}/logs/${job}` }],
};

/** The least value that a schema allows: the fields that no test looks at. */
function filler(node) {
  const schema = follow(node);
  if (schema.nullable && !schema.enum) return null;
  if (schema.anyOf ?? schema.allOf ?? schema.oneOf) return filler((schema.anyOf ?? schema.allOf ?? schema.oneOf)[0]);
  const members = () => Object.fromEntries((schema.required ?? []).map((name) => [name, filler(schema.properties[name])]));
  return schema.enum?.[0] ?? { string: "", integer: 0, number: 0, boolean: false, array: [] }[schema.type] ?? members();
}
function complete(node, value) {
  const schema = follow(node);
  if (value === null || typeof value !== "object") return value;
  if (schema.anyOf ?? schema.allOf) return complete((schema.anyOf ?? schema.allOf)[0], value);
  if (Array.isArray(value)) return value.map((item) => complete(schema.items, item));
  const known = Object.entries(value).filter(([name]) => schema.properties[name]);
  return { ...filler({ ...schema, nullable: false }), ...Object.fromEntries(known.map(([name, member]) => [name, complete(schema.properties[name], member)])) };
}

let [lastChange, limitedUntil] = [0, 0];

function answer(request, url, body) {
  if (url.pathname.startsWith("/logs/")) {
    assert.equal(request.headers.authorization, undefined);
    return [200, Buffer.from(stored(`log-${url.pathname.slice(6)}`))];
  }
  assert.ok(request.headers["user-agent"] && request.headers["x-github-api-version"]);
  assert.ok(Date.now() >= limitedUntil, "a request came while the rate limit lasted");
  if (request.method !== "GET") {
    assert.ok(Date.now() - lastChange >= 1000, "two changes came within a second");
    lastChange = Date.now();
  }
  const fault = stored("fault");
  const reset = { "x-ratelimit-remaining": 0, "x-ratelimit-reset": Math.floor(Date.now() / 1000) + 1000 };
  if (fault === "expired" || request.headers.authorization !== `Bearer ${GITHUB_TOKEN}`) return error(401, "Bad credentials");
  if (fault === "primary") return error(403, "API rate limit exceeded", reset);
  if (fault === "untimed") return error(403, "You have exceeded a secondary rate limit");
  if (fault === "secondary") {
    limitedUntil = Date.now() + 2000;
    return error(429, "You have exceeded a secondary rate limit", { "retry-after": 3 });
  }
  if (fault === "echo") return error(500, `Broken by ${GITHUB_TOKEN}`);
  if (url.pathname === "/user") return [200, complete(spec.components.schemas["public-user"], { id: 5, login: "owner" })];
  for (const [route, handle] of Object.entries(routes)) {
    const [method, template] = route.split(" ");
    const pattern = `^(?:/repos/owner/repo|/repositories/7)${template.replace(/\{(\w+)\}/, "(?<$1>[^/]*)")}$`;
    const match = new RegExp(pattern).exec(url.pathname);
    if (method !== request.method || !match) continue;
    const operation = spec.paths[`/repos/{owner}/{repo}${template}`][method.toLowerCase()];
    for (const name of url.searchParams.keys()) assert.ok(operation.parameters.some((known) => follow(known).name === name), name);
    const sent = body.length > 0 ? JSON.parse(body) : undefined;
    if (operation.requestBody) validate(operation.requestBody.content["application/json"].schema, sent);
    let [status, reply, headers] = handle({ url, ...match.groups, ...Object.fromEntries(url.searchParams) }, sent, fault);
    // Any route can give it, and few list it.
    if (status === 403) return [status, reply];
    const schema = follow(operation.responses[status] ?? assert.fail(`${status} is not documented`)).content?.["application/json"].schema;
    if (schema) validate(schema, (reply = complete(schema, reply)));
    return [status, reply, headers];
  }
  assert.fail("this is not in the description");
}

createServer(async (request, response) => {
  if (request.url.startsWith("/owner/") || request.url.startsWith("/signed/")) return serveGit(request, response);
  const body = await buffer(request);
  appendFileSync(`${GIT_DIR}/requests`, `${request.method} ${request.url}\n`);
  try {
    const [status, reply, headers] = answer(request, new URL(request.url, origin), body);
    response.writeHead(status, headers).end(Buffer.isBuffer(reply) ? reply : JSON.stringify(reply));
  } catch (failure) {
    appendFileSync(`${GIT_DIR}/violations`, `${request.method} ${request.url}: ${failure.stack}\n`);
    response.writeHead(500).end();
  }
}).listen(FREE_PORT, "127.0.0.1");
