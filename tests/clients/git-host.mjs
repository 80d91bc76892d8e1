// A git host on loopback: `git http-backend` behind a password, and a Git LFS server whose objects are behind
// signed links. Its repositories are in $GIT_ROOT, and it misbehaves as $GIT_ROOT/git-fault says.
import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { appendFileSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const { GIT_ROOT, GIT_LOGIN, FREE_PORT, TLS } = process.env;
const LFS = "application/vnd.git-lfs+json";
const SIGNATURE = "signed-by-the-git-host";
const currentFault = () => (existsSync(`${GIT_ROOT}/git-fault`) ? readFileSync(`${GIT_ROOT}/git-fault`, "utf8") : "");
const object = (oid) => `${GIT_ROOT}/lfs/${oid}`;

async function backend(request, response, url, fault) {
  const env = {
    PATH: process.env.PATH,
    GIT_PROJECT_ROOT: GIT_ROOT,
    GIT_HTTP_EXPORT_ALL: "1",
    REMOTE_USER: "test",
    REQUEST_METHOD: request.method,
    PATH_INFO: url.pathname,
    QUERY_STRING: url.search.slice(1),
    CONTENT_TYPE: request.headers["content-type"] ?? "",
    HTTP_CONTENT_ENCODING: request.headers["content-encoding"] ?? "",
    GIT_PROTOCOL: request.headers["git-protocol"] ?? "",
  };
  const git = spawn("git", ["http-backend"], { env, stdio: ["pipe", "pipe", "ignore"] });
  request.pipe(git.stdin.on("error", () => {}));
  if (fault === "lose the reply" && url.pathname.endsWith("/git-receive-pack")) {
    await buffer(git.stdout);
    return response.destroy();
  }
  let [head, sent] = [Buffer.alloc(0), 0];
  for await (let bytes of git.stdout) {
    if (!response.headersSent) {
      head = Buffer.concat([head, bytes]);
      const end = head.indexOf("\r\n\r\n");
      if (end < 0) continue;
      const headers = Object.fromEntries(head.subarray(0, end).toString().split("\r\n").map((line) => line.split(": ")));
      response.writeHead(parseInt(headers.Status ?? "200"), headers);
      bytes = head.subarray(end + 4);
    }
    sent += bytes.length;
    if (sent > 500_000 && fault === "cut") return response.destroy();
    if (sent > 500_000 && fault === "stall") writeFileSync(`${GIT_ROOT}/stalled`, "");
    while (sent > 500_000 && currentFault() === "stall") await sleep(50);
    await new Promise((written) => response.write(bytes, written));
  }
  response.end();
}

async function batch(request, response, origin) {
  if (request.headers.accept !== LFS || !request.headers["content-type"].startsWith(LFS)) return response.writeHead(406).end();
  const { operation, objects } = JSON.parse(await buffer(request));
  const link = (path) => ({ href: `${origin}/signed/${path}`, header: { Authorization: SIGNATURE } });
  const plan = ({ oid }) => {
    const isThere = existsSync(object(oid));
    if (operation === "upload") return isThere ? {} : { actions: { upload: link(oid), verify: link(`${oid}/verify`) } };
    return isThere ? { actions: { download: link(oid) } } : { error: { code: 404, message: "Object does not exist" } };
  };
  response.writeHead(200, { "content-type": LFS }).end(JSON.stringify({ objects: objects.map((each) => ({ ...each, ...plan(each) })) }));
}

// It takes what it is given, as a plain object store does. An object counts once it has been verified.
async function transfer(request, response, [oid, step], origin) {
  if (step === "stored") {
    return request.headers.authorization ? response.writeHead(400).end() : response.end(readFileSync(object(oid)));
  }
  if (request.headers.authorization !== SIGNATURE) return response.writeHead(403).end();
  if (request.method === "GET") {
    // Another origin.
    const elsewhere = origin.includes("localhost") ? origin.replace("localhost", "127.0.0.1") : origin.replace("127.0.0.1", "localhost");
    return response.writeHead(302, { location: `${elsewhere}/signed/${oid}/stored` }).end();
  }
  if (!request.headers["content-length"]) return response.writeHead(411).end();
  const body = await buffer(request);
  mkdirSync(`${GIT_ROOT}/lfs`, { recursive: true });
  if (step === "verify") writeFileSync(object(oid), readFileSync(object(`${oid}.new`)));
  else writeFileSync(object(`${oid}.new`), body);
  if (!step && createHash("sha256").update(body).digest("hex") !== oid) writeFileSync(`${GIT_ROOT}/poisoned`, oid);
  response.end();
}

export async function serveGit(request, response) {
  const origin = `${TLS ? "https" : "http"}://${request.headers.host}`;
  const [url, fault] = [new URL(request.url, origin), currentFault()];
  appendFileSync(`${GIT_ROOT}/git-requests`, `${request.method} ${request.url}\n`);
  const refuse = (status, text, headers) => response.writeHead(status, { "content-type": "text/plain", ...headers }).end(text);
  const login = `Basic ${btoa(GIT_LOGIN)}`;
  try {
    if (url.pathname.startsWith("/signed/")) return await transfer(request, response, url.pathname.split("/").slice(2), origin);
    if (fault === "hang") return;
    if (fault === "moved") return refuse(301, "", { location: `${origin}/elsewhere.git` });
    if (fault === "echo") return refuse(500, `Broken by ${GIT_LOGIN} in ${request.headers.authorization}\n`);
    const isPublic = url.pathname.includes("-public") && !request.url.includes("receive-pack");
    if (fault === "expired" || (!isPublic && request.headers.authorization !== login)) {
      return refuse(401, "Bad credentials\n", { "www-authenticate": 'Basic realm="git"' });
    }
    if (fault === "read-only" && request.url.includes("receive-pack")) return refuse(403, "Write access not granted\n");
    if (url.pathname.endsWith("/info/lfs/objects/batch")) return await batch(request, response, origin);
    await backend(request, response, url, fault);
  } catch {
    response.destroy();
  }
}

if (process.argv[1].endsWith("git-host.mjs")) {
  const tls = TLS && { key: readFileSync(`${TLS}.key`), cert: readFileSync(`${TLS}.pem`) };
  (tls ? createTlsServer(tls, serveGit) : createServer(serveGit)).listen(FREE_PORT, "127.0.0.1");
}
