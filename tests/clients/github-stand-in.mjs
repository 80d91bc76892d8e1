// A loopback stand-in for GitHub's REST API, over the real git repository in $GIT_DIR.
// Every request and reply is checked against GitHub's published OpenAPI description.
// It logs each request to $GIT_DIR/requests, and misbehaves as $GIT_DIR/fault says.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { appendFileSync, existsSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import Ajv from "ajv";

const { GIT_DIR, GITHUB_TOKEN, FREE_PORT } = process.env;
const file = new URL("node_modules/@octokit/openapi/generated/api.github.com.json", import.meta.url);
// Ajv takes `nullable` only beside `type`.
const spec = JSON.parse(readFileSync(file), (_, node) =>
  node?.nullable === true && !node.type ? { anyOf: [{ ...node, nullable: undefined }, { type: "null" }] } : node,
);
const ajv = new Ajv({ strict: false, validateFormats: false, validateSchema: false }).addSchema({ components: spec.components }, "spec");
const follow = (node) => (node?.$ref ? follow(node.$ref.split("/").slice(1).reduce((at, key) => at[key], spec)) : node);
function validate(schema, value) {
  const check = ajv.compile(JSON.parse(JSON.stringify(schema).replaceAll('"#/', '"spec#/')));
  assert.ok(check(value), ajv.errorsText(check.errors));
}

const identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"];
const raw = (args, input) => execFileSync("git", [...identity, ...args], { input, maxBuffer: 1 << 28, stdio: "pipe" });
const git = (args, input) => raw(args, input).toString().trim();
function lookUp(name) {
  try {
    return git(["rev-parse", "--verify", name]);
  } catch {}
}
const entries = (...args) =>
  git(["ls-tree", "-z", "--long", ...args])
    .split("\0")
    .filter(Boolean)
    .map((line) => line.match(/^(\d+) (\w+) (\w+) +(\S+)\t(.*)$/s))
    .map(([, mode, type, sha, size, path]) => ({ mode, type, sha, size: Number(size) || 0, path }));
const store = (content) => git(["hash-object", "-w", "--stdin"], content);
function writeTree(base, changes) {
  git(["read-tree", base ?? "--empty"]);
  for (const { path, mode, sha, content } of changes) {
    assert.ok(sha !== null || lookUp(`${base}:${path}`), "GitHub refuses to delete what is not there");
    git(["update-index", "-z", "--index-info"], `${sha === null ? `0 ${"0".repeat(40)}` : `${mode} ${sha ?? store(content)}`}\t${path}\0`);
  }
  return git(["write-tree"]);
}

const error = (status, message, headers) => [status, { message }, headers];
const reference = (status, name, sha) => [status, { ref: `refs/${name}`, object: { type: "commit", sha, url: "" } }];
const pulls = [];

const routes = {
  "GET ": () => [200, { default_branch: "main" }],
  "GET /git/ref/{ref}": ({ ref }) => {
    if (git(["for-each-ref"]) === "") return error(409, "Git Repository is empty.");
    const sha = lookUp(`refs/${ref}`);
    return sha ? reference(200, ref, sha) : error(404, "Not Found");
  },
  "GET /git/commits/{commit_sha}": ({ commit_sha: sha }) => [200, { sha, tree: { sha: lookUp(`${sha}^{tree}`), url: "" } }],
  "GET /git/trees/{tree_sha}": ({ tree_sha: sha }) => [200, { sha, tree: entries("-r", "-t", sha), truncated: false }],
  "GET /git/blobs/{file_sha}": ({ file_sha: sha }) => [200, { sha, content: raw(["cat-file", "blob", sha]).toString("base64") }],
  "GET /contents/{path}": ({ path, ref = "main" }) => {
    const sha = lookUp(`refs/heads/${ref}:${path}`);
    if (!sha) return error(404, "Not Found");
    const links = { url: "", git_url: "", html_url: "", download_url: "", _links: { git: "", html: "", self: "" } };
    if (git(["cat-file", "-t", sha]) === "tree") {
      return [200, entries(sha).map((entry) => ({ ...links, ...entry, name: entry.path, type: entry.type === "tree" ? "dir" : "file" }))];
    }
    const bytes = raw(["cat-file", "blob", sha]);
    const content = bytes.length > 1e6 ? { encoding: "none", content: "" } : { encoding: "base64", content: bytes.toString("base64").replace(/.{60}/g, "$&\n") };
    return [200, { ...links, ...content, type: "file", name: path, path, sha, size: bytes.length }];
  },
  "PUT /contents/{path}": ({ path }, { message, branch, content }) => {
    const sha = git(["commit-tree", "-m", message, writeTree(null, [{ path, mode: "100644", content: Buffer.from(content, "base64") }])]);
    git(["update-ref", `refs/heads/${branch}`, sha]);
    return [201, { commit: { sha } }];
  },
  "GET /tarball/{ref}": ({ ref }) => [302, undefined, { location: `http://127.0.0.1:${FREE_PORT}/signed/${ref}` }],
  "POST /git/blobs": (_, { content, encoding }) => [201, { sha: store(Buffer.from(content, encoding)) }],
  "POST /git/trees": (_, { base_tree, tree }) => [201, { sha: writeTree(base_tree, tree) }],
  "POST /git/commits": (_, { message, tree, parents }, fault) => {
    const commit = (text) => git(["commit-tree", "-m", text, ...parents.flatMap((parent) => ["-p", parent]), tree]);
    if (fault?.startsWith("move ")) git(["update-ref", fault.slice(5), commit("Somebody else's")]);
    return [201, { sha: commit(message) }];
  },
  "POST /git/refs": (_, { ref, sha }) => {
    if (lookUp(ref)) return error(422, "Reference already exists");
    git(["update-ref", ref, sha]);
    return reference(201, ref.slice(5), sha);
  },
  "PATCH /git/refs/{ref}": ({ ref }, { sha, force }) => {
    assert.equal(force, false);
    if (lookUp(`${sha}^`) !== lookUp(`refs/${ref}`)) return error(422, "Update is not a fast forward");
    git(["update-ref", `refs/${ref}`, sha]);
    return reference(200, ref, sha);
  },
  "GET /pulls": ({ head }) => [200, pulls.filter((pull) => `owner:${pull.branch}` === head)],
  "POST /pulls": (_, { head, title }) => {
    pulls.push({ number: pulls.length + 1, title, branch: head, html_url: `https://github.example/pull/${pulls.length + 1}` });
    return [201, pulls.at(-1)];
  },
};

/** The least value that a schema allows: the fields that no test looks at. */
function filler(node) {
  const schema = follow(node);
  if (schema.nullable && !schema.enum) return null;
  if (schema.anyOf ?? schema.allOf) return filler((schema.anyOf ?? schema.allOf)[0]);
  const members = () => Object.fromEntries((schema.required ?? []).map((name) => [name, filler(schema.properties[name])]));
  return schema.enum?.[0] ?? { string: "", integer: 0, number: 0, boolean: false, array: [] }[schema.type] ?? members();
}
function complete(node, value) {
  const schema = follow(node);
  if (schema.oneOf) return value;
  return Array.isArray(value) ? value.map((item) => complete(schema.items, item)) : { ...filler(schema), ...value };
}

function answer(request, url, body) {
  if (url.pathname.startsWith("/signed/")) {
    assert.equal(request.headers.authorization, undefined);
    return [200, raw(["archive", "--format=tar.gz", "--prefix=owner-repo-1234567/", url.pathname.slice(8)])];
  }
  assert.ok(request.headers["user-agent"] && request.headers["x-github-api-version"]);
  const fault = existsSync(`${GIT_DIR}/fault`) ? readFileSync(`${GIT_DIR}/fault`, "utf8") : undefined;
  const reset = { "x-ratelimit-remaining": 0, "x-ratelimit-reset": Math.floor(Date.now() / 1000) + 1000 };
  if (fault === "expired" || request.headers.authorization !== `Bearer ${GITHUB_TOKEN}`) return error(401, "Bad credentials");
  if (fault === "primary") return error(403, "API rate limit exceeded", reset);
  if (fault === "secondary") return error(429, "You have exceeded a secondary rate limit", { "retry-after": 42 });
  if (fault === "echo") return error(500, `Broken by ${GITHUB_TOKEN}`);
  for (const [route, handle] of Object.entries(routes)) {
    const [method, template] = route.split(" ");
    const match = new RegExp(`^/repos/owner/repo${template.replace(/\{(\w+)\}/, "(?<$1>.*)")}$`).exec(decodeURIComponent(url.pathname));
    if (method !== request.method || !match) continue;
    const operation = spec.paths[`/repos/{owner}/{repo}${template}`][method.toLowerCase()];
    for (const name of url.searchParams.keys()) assert.ok(operation.parameters.some((known) => follow(known).name === name), name);
    const sent = body.length > 0 ? JSON.parse(body) : undefined;
    if (operation.requestBody) validate(operation.requestBody.content["application/json"].schema, sent);
    let [status, reply, headers] = handle({ ...match.groups, ...Object.fromEntries(url.searchParams) }, sent, fault);
    const schema = follow(operation.responses[status] ?? assert.fail(`${status} is not documented`)).content?.["application/json"].schema;
    if (schema) validate(schema, (reply = complete(schema, reply)));
    return [status, reply, headers];
  }
  assert.fail("this is not in the description");
}

createServer(async (request, response) => {
  const body = await buffer(request);
  appendFileSync(`${GIT_DIR}/requests`, `${request.method} ${request.url}\n`);
  try {
    const [status, reply, headers] = answer(request, new URL(request.url, "http://localhost"), body);
    response.writeHead(status, headers).end(Buffer.isBuffer(reply) ? reply : JSON.stringify(reply));
  } catch (failure) {
    appendFileSync(`${GIT_DIR}/violations`, `${request.method} ${request.url}: ${failure.stack}\n`);
    response.writeHead(500).end();
  }
  rmSync(`${GIT_DIR}/index`, { force: true });
}).listen(FREE_PORT, "127.0.0.1");
