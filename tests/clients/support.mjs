// What the scripts share: the server's address, a browser, and an owner who gives consent in it.
import { accessSync } from "node:fs";
import { createServer } from "node:http";
import { delimiter, join } from "node:path";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { chromium } from "playwright-core";

export const { SERVER_URL: origin, PASSWORD: password, TOKEN: token } = process.env;
export const mcpUrl = new URL("/mcp", origin);

function findChromium() {
  const names = ["chromium", "chromium-browser", "google-chrome"];
  for (const path of process.env.PATH.split(delimiter).flatMap((dir) => names.map((name) => join(dir, name)))) {
    try {
      accessSync(path);
      return path;
    } catch {}
  }
  throw new Error("No Chromium on PATH. scripts/test installs it.");
}

/** Runs `use` with a phone-sized page, and fails if the page breaks its own content security policy. */
export async function withPage(use, { mapping = "", ...options } = {}) {
  // Only loopback resolves, so the browser reaches nothing else.
  const args = [`--host-resolver-rules=${mapping}MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE *.localhost, EXCLUDE 127.0.0.1`];
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? findChromium(), args });
  try {
    const page = await browser.newPage({ viewport: { width: 375, height: 740 }, ...options });
    const violations = [];
    page.on("console", (message) => /Content Security Policy/.test(message.text()) && violations.push(message.text()));
    const result = await use(page);
    if (violations.length > 0) throw new Error(violations.join("\n"));
    return result;
  } finally {
    await browser.close();
  }
}

/** Fails if the page scrolls sideways on a phone. With $SCREENSHOTS, also saves it there in four looks. */
export async function look(page, name) {
  const overflow = await page.evaluate(() => document.documentElement.scrollWidth - innerWidth);
  if (overflow > 0) throw new Error(`${name} is ${overflow}px too wide`);
  if (!process.env.SCREENSHOTS) return;
  for (const width of [1100, 375]) {
    for (const colorScheme of ["dark", "light"]) {
      await page.setViewportSize({ width, height: 740 });
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}-${width}-${colorScheme}.png`), fullPage: true });
    }
  }
}

/** Fills in the consent page, and returns the URL that the browser ends up at. */
export function consent(url) {
  return withPage(async (page) => {
    await page.goto(String(url));
    await look(page, "consent");
    await page.getByLabel("Admin password").fill(password);
    const arrival = page.waitForResponse((response) => new URL(response.url()).searchParams.has("code"));
    await page.getByLabel("Admin password").press("Enter");
    return new URL((await arrival).url());
  });
}

/** A loopback server that does not keep the script alive. */
export async function listen(handle) {
  const server = createServer(handle).unref();
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return `http://127.0.0.1:${server.address().port}`;
}

/** Connects one of the official SDK's clients, given only the URL. */
export async function signIn(newClient, Transport) {
  const redirectUrl = `${await listen((_, response) => response.end("Signed in"))}/callback`;
  const saved = {};
  const authProvider = {
    redirectUrl,
    clientMetadata: { client_name: "Official SDK", redirect_uris: [redirectUrl] },
    clientInformation: () => saved.client,
    saveClientInformation: (client) => void (saved.client = client),
    tokens: () => saved.tokens,
    saveTokens: (tokens) => void (saved.tokens = tokens),
    codeVerifier: () => saved.verifier,
    saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
    redirectToAuthorization: (url) => void (saved.url = url),
  };
  const first = new Transport(mcpUrl, { authProvider });
  await newClient()
    .connect(first)
    .catch((error) => {
      if (!saved.url) throw error;
    });
  const { searchParams } = await consent(saved.url);
  await first.finishAuth(searchParams.get("code"), searchParams.get("iss"));
  const client = newClient();
  await client.connect(new Transport(mcpUrl, { authProvider }));
  return { client, saved };
}

/** The official client, with the test's bearer token. */
export async function connect() {
  const client = new Client({ name: "test", version: "1" });
  const requestInit = { headers: { authorization: `Bearer ${token}` } };
  await client.connect(new StreamableHTTPClientTransport(mcpUrl, { requestInit }));
  return client;
}
