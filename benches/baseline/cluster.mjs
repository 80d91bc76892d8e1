// A fake API server: node cluster.mjs PORT PROGRAM DIRECTORY. A pod runs at once, and an exec starts a new worker.
import { spawn } from "node:child_process";
import { mkdirSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { WebSocketServer } from "ws";

const [port, program, directory] = process.argv.slice(2);
const objects = { pods: new Map(), persistentvolumeclaims: new Map(), networkpolicies: new Map() };
const running = { name: "sandbox", image: "", imageID: "", ready: true, restartCount: 0, state: { running: {} } };
const route = (request) => request.url.match(/namespaces\/[^/]+\/(\w+)\/?([\w-]*)/).slice(1);

function list(kind, request) {
  const selector = new URL(request.url, "http://127.0.0.1").searchParams.get("labelSelector");
  const labels = selector?.split(",").map((pair) => pair.split("=")) ?? [];
  return [...objects[kind].values()].filter(({ metadata }) => labels.every(([key, value]) => metadata.labels?.[key] === value));
}

const server = createServer(async (request, response) => {
  const [kind, name] = route(request);
  let answer = name ? objects[kind].get(name) : { metadata: {}, items: list(kind, request) };
  if (request.method === "POST") {
    answer = await json(request);
    if (kind === "pods") answer.status = { containerStatuses: [running] };
    objects[kind].set(answer.metadata.name, answer);
  }
  response.statusCode = answer ? 200 : 404;
  response.end(JSON.stringify(answer ?? { kind: "Status", status: "Failure", reason: "NotFound", code: 404 }));
});

new WebSocketServer({ server }).on("connection", (socket, request) => {
  const cwd = `${directory}/${route(request)[1]}`;
  mkdirSync(cwd, { recursive: true });
  const worker = spawn(program, ["worker", cwd], { cwd, stdio: ["pipe", "pipe", "ignore"] });
  const send = (bytes) => socket.send(Buffer.concat([Buffer.of(1), bytes]));
  send(Buffer.from("\n"));
  worker.stdout.on("data", send);
  worker.stdin.on("error", () => socket.close());
  socket.on("message", (bytes) => worker.stdin.write(bytes.subarray(1)));
  socket.on("close", () => worker.kill());
});
server.listen({ port, host: "127.0.0.1", backlog: 4096 });
