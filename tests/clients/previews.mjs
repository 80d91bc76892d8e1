// A person uses a framework's dev server through its preview link. The argument names the framework.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { request as httpRequest } from "node:http";
import { call, client, create, install, run, startDjango } from "./agent.mjs";
import { withPage } from "./support.mjs";

const app = (name) => readFileSync(new URL(`apps/${name}`, import.meta.url), "utf8");
const edit = (path, old, text) => call("edit_file", { path, edits: [{ old, new: text }] });

/** Fails if the page asks for anything but the link's own origin, or if anything that it asks for fails. */
async function visit(port, use) {
  const { url } = (await call("share", { port })).structuredContent;
  assert.match(url, /^https:\/\/\w+\.preview\.example\.net\/$/);
  const mapping = `MAP *.preview.example.net:443 127.0.0.1:${process.env.TLS_PORT}, `;
  await withPage(
    async (page) => {
      const faults = [];
      page.setDefaultTimeout(100_000);
      page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
      page.on("response", (response) => response.status() >= 400 && faults.push(`${response.status()} ${response.url()}`));
      page.on("websocket", (socket) => socket.on("socketerror", (error) => faults.push(`${error} ${socket.url()}`)));
      await use(page, url).finally(() => assert.deepEqual(faults.filter((fault) => !fault.endsWith("favicon.ico")), []));
    },
    { mapping, ignoreHTTPSErrors: true },
  );
}

/** The form sets a cookie and redirects, and the next page greets by that cookie. */
async function signUp(page, url) {
  await page.getByLabel("Name").fill("Ada");
  await page.getByRole("button", { name: "Send" }).click();
  await page.getByRole("heading", { name: "Hello, Ada" }).waitFor();
  assert.equal(page.url(), `${url}?sent`);
}

async function usePythonApp(page, url) {
  await page.goto(url);
  await signUp(page, url);
  await page.getByText("echo: ping").waitFor();
  assert.equal(await page.getByRole("heading").evaluate((heading) => getComputedStyle(heading).color), "rgb(0, 128, 0)");
  await page.getByText("It runs at http://localhost:8000.").waitFor();
}

const frameworks = {
  async vite() {
    await create({ template: "react" });
    await run("npm run dev", "ready in");
    await visit(5173, async (page, url) => {
      const connected = page.waitForEvent("console", (message) => message.text().includes("[vite] connected"));
      await page.goto(url);
      await page.getByRole("button").click();
      await connected;
      // The change arrives over the WebSocket: the page is not loaded again, so its count stays.
      await edit("src/App.jsx", "Hello from React", "Hot");
      await page.getByRole("heading", { name: "Hot" }).waitFor();
      assert.equal(await page.getByRole("button").innerText(), "Clicked 1 times");
    });
  },

  async next() {
    await create({ template: "next" }, { "app/page.js": app("next-page.jsx") });
    await run("npm run dev", "Ready in");
    await run("curl -fs localhost:3000");
    await visit(3000, async (page, url) => {
      const connected = page.waitForEvent("console", (message) => message.text().includes("[HMR] connected"));
      await page.goto(url);
      await connected;
      await signUp(page, url);
      await edit("app/page.js", "Hello,", "Hot,");
      await page.getByRole("heading", { name: "Hot, Ada" }).waitFor();
    });
  },

  async django() {
    await startDjango();
    await visit(8000, async (page, url) => {
      await page.goto(`${url}admin/`);
      await page.getByLabel("Username").fill("admin");
      await page.getByLabel("Password").fill("tulip-42");
      await page.getByRole("button", { name: "Log in" }).click();
      await page.getByRole("heading", { name: "Site administration" }).waitFor();
      assert.equal(page.url(), `${url}admin/`);
    });
    // Another site's form is still refused.
    const { host } = new URL((await call("share", { port: 8000 })).structuredContent.url);
    const token = "a".repeat(32);
    const post = (origin) =>
      new Promise((done) => {
        const headers = { host, origin, cookie: `csrftoken=${token}`, "x-csrftoken": token };
        httpRequest(`${process.env.SERVER_URL}/admin/login/`, { method: "POST", headers }, (reply) => done(reply.resume().statusCode)).end();
      });
    assert.deepEqual([await post(`https://${host}`), await post(`https://${host}.example.org`)], [200, 403]);
  },

  async fastapi() {
    await create({}, { "app.py": app("fastapi_app.py"), "page.html": app("page.html"), "static/style.css": "h1 { color: green }" });
    await install("fastapi", "uvicorn", "websockets", "jinja2", "python-multipart");
    await run("uvicorn app:app", "Uvicorn running");
    await visit(8000, async (page, url) => {
      await usePythonApp(page, url);
      // What a page reads and saves again reaches the application without the link.
      const readAndSave = async () => {
        const body = await (await fetch("/settings")).text();
        const saved = await fetch("/settings", { method: "PUT", body, headers: { "content-type": "application/json" } });
        return [JSON.parse(body).hook, await saved.json()];
      };
      assert.deepEqual(await page.evaluate(readAndSave), [`${url}hook`, "localhost:8000"]);
    });
  },

  async flask() {
    await create({}, { "app.py": app("flask_app.py"), "page.html": app("page.html"), "static/style.css": "h1 { color: green }" });
    await install("flask", "flask-sock");
    await run("flask run --port 8000", "Running on");
    await visit(8000, usePythonApp);
  },
};
await frameworks[process.argv[2]]();
await client.close();
