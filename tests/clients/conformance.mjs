// The scenarios of the official conformance suite that apply to a real server.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { request } from "node:http";
import { fileURLToPath } from "node:url";
import { consent, listen, mcpUrl, origin, token } from "./support.mjs";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));

async function conformance(args, onOutput = () => {}) {
  const child = spawn(process.execPath, [here("node_modules/.bin/conformance"), ...args], { cwd: process.env.HOME });
  let printed = "";
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (chunk) => onOutput((printed += chunk)));
  const [code] = await once(child, "close");
  assert.equal(code, 0, printed);
  return printed;
}

// The suite cannot send a token, so a proxy adds one. It leaves Host and Origin alone.
const proxy = await listen((incoming, outgoing) => {
  const headers = { ...incoming.headers, authorization: `Bearer ${token}` };
  const upstream = request(new URL(incoming.url, origin), { method: incoming.method, headers }, (response) =>
    response.pipe(outgoing.writeHead(response.statusCode, response.headers)),
  );
  incoming.pipe(upstream.on("error", () => outgoing.destroy()));
});

const both = ["tools-list", "dns-rebinding-protection"];
const scenarios = {
  "2025-11-25": ["server-initialize", "ping", ...both],
  "2026-07-28": ["http-header-validation", "server-sse-multiple-streams", "server-stateless", "caching", ...both],
};
for (const [version, names] of Object.entries(scenarios)) {
  for (const name of names) {
    const target = ["--url", `${proxy}/mcp`, "--spec-version", version, "--scenario", name];
    const printed = await conformance(["server", ...target, "--expected-failures", here("conformance-baseline.yml")]);
    console.log(version, name, printed.match(/Passed: [1-9].*/)[0]);
  }
}

const port = process.env.FREE_PORT;
const metadata = { redirect_uris: [`http://127.0.0.1:${port}/callback`], token_endpoint_auth_method: "none" };
const registration = await fetch(`${origin}/register`, { method: "POST", body: JSON.stringify(metadata) });
const client = ["--client-id", (await registration.json()).client_id, "--resource", mcpUrl.href, "--port", port];
let signingIn;
const printed = await conformance(["authorization", "--url", origin, ...client], (text) => {
  const url = text.match(/(http\S+\/authorize\?\S+)\s/)?.[1];
  if (url) signingIn ??= consent(url);
});
assert.ok(await signingIn, "the code grant was skipped");
for (const name of ["authorization-server-metadata-endpoint", "authorization-code-grant"]) {
  console.log(printed.match(new RegExp(`${name}: [1-9]\\d* passed, 0 failed`))?.[0] ?? assert.fail(printed));
}
