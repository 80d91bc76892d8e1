// This follows node.cjs where the proxy is the only way out.

// Before 22.21 and 24, Node's fetch cannot be told to use a proxy.
if (globalThis.fetch && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  const direct = globalThis.fetch;
  let isRouted = false;
  globalThis.fetch = function fetch(...parameters) {
    if (!isRouted) {
      isRouted = true;
      routeThroughProxy();
    }
    return direct(...parameters);
  };
}

function routeThroughProxy() {
  const key = Symbol.for("undici.globalDispatcher.1");
  // This loads Node's client, which makes the default dispatcher. A program that has set another knows what it wants.
  void new Headers();
  const Agent = globalThis[key]?.constructor;
  if (Agent?.name === "Agent" && !Object.keys(require.cache).some((file) => file.includes("/node_modules/undici/"))) {
    globalThis[key] = new Agent({ connect });
  }
}

function connect({ hostname, protocol, port, servername }, done) {
  const isSecure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  const target = { host, port: Number(port) || (isSecure ? 443 : 80) };
  const net = require("node:net");
  const secure = (socket) => {
    const name = servername || (net.isIP(host) ? undefined : host);
    const tls = require("node:tls").connect({ socket, host, servername: name, ALPNProtocols: ["http/1.1"] });
    whenOpen(tls, "secureConnect", done);
  };
  const opened = (error, socket) => (error || !isSecure ? done(error, socket) : secure(socket));

  const { http_proxy: proxy, no_proxy: exempt = "" } = process.env;
  const isExempt = (name) => host === name || (name.startsWith(".") && host.endsWith(name));
  if (!proxy || exempt.split(",").some(isExempt)) return whenOpen(net.connect(target), "connect", opened);
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${target.port}`;
  const request = require("node:http").request(proxy, { method: "CONNECT", path, agent: false });
  request.on("error", done).on("connect", ({ statusCode, statusMessage }, socket) => {
    if (statusCode === 200) return opened(null, socket);
    socket.destroy();
    done(new Error(statusMessage));
  });
  request.end();
}

function whenOpen(socket, event, done) {
  socket.once("error", done).once(event, () => done(null, socket.off("error", done)));
}
