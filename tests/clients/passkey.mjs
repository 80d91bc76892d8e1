// The owner enrols a passkey, lists it on production, and decides two deploys with it.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { connect, look, origin, password, withPage } from "./support.mjs";

const client = await connect();
const call = async (name, args) => (await client.callTool({ name, arguments: args })).structuredContent;

await withPage(async (page) => {
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("WebAuthn.enable");
  const options = { protocol: "ctap2", transport: "internal", hasResidentKey: true, hasUserVerification: true };
  await devtools.send("WebAuthn.addVirtualAuthenticator", { options: { ...options, isUserVerified: true } });

  const first = await call("prod_deploy", { project: "app" });
  await page.goto(first.approval_url);
  await look(page, "sign-in");
  await page.getByLabel("Admin password").fill(password);
  await page.getByRole("button", { name: "Sign in" }).click();
  await page.getByText("Production lists no passkey").waitFor();

  // One passkey of each kind that the gate takes. The authenticator gets to choose from one alone.
  const lines = [];
  for (const alg of [-257, -8, -7]) {
    await page.goto(`${origin}/admin/passkeys`);
    await page.evaluate((only) => {
      const create = navigator.credentials.create.bind(navigator.credentials);
      // Some password managers throw here, and some return null.
      if (only !== -257) AuthenticatorAttestationResponse.prototype.getPublicKey = () => (only === -8 ? null : null.key);
      navigator.credentials.create = ({ publicKey }) =>
        create({ publicKey: { ...publicKey, pubKeyCredParams: publicKey.pubKeyCredParams.filter((p) => p.alg === only) } });
    }, alg);
    await page.getByRole("button", { name: "Create a passkey" }).click();
    await page.getByText("does not list this passkey yet").waitFor();
    await page.getByRole("button", { name: "Copy" }).first().click();
    await page.getByRole("button", { name: "Copied" }).waitFor();
    lines.push(await page.evaluate(() => navigator.clipboard.readText()));
  }
  assert.match(await page.locator("#nix").textContent(), /^services.mcp-sandbox.gate.approvers = \[\n {2}"passkey [^"]* phone"\n\];\n$/);
  await look(page, "passkeys");

  const config = readFileSync(process.env.GATE_CONFIG, "utf8");
  writeFileSync(process.env.GATE_CONFIG, lines[2] + config);
  await page.getByText("Production lists this passkey.").waitFor();
  for (const [line, button, outcome] of [
    [lines[0], "Deny", "denied"],
    [lines[1], "Deny", "denied"],
    [lines[2], "Approve", "succeeded"],
  ]) {
    writeFileSync(process.env.GATE_CONFIG, line + config);
    const job = await call("prod_deploy", { project: "app" });
    assert.equal(job.status, "pending_approval");
    await page.goto(job.approval_url);
    const shown = await page.locator("dl").innerText();
    for (const fact of ["prod", job.host, "Deploy of app", job.revision, "Live now"]) assert.ok(shown.includes(fact), fact);
    const added = await page.locator(".added").allInnerTexts();
    assert.ok(added.includes("+DROP TABLE users; -- ⟨U+202E⟩<b>"), added.join("\n"));
    await page.getByText("may not be what they seem").waitFor();
    await look(page, "approval");
    await page.getByRole("button", { name: button }).click();
    await page.getByRole("heading", { name: "Production job" }).waitFor();
    assert.equal((await call("prod_job", { job: job.job })).status, outcome);
  }
  await page.getByText("It went live.").waitFor();
  await page.getByRole("link", { name: "Production" }).click();
  await page.getByText(/Approved by .*phone/).waitFor();
}, { permissions: ["clipboard-read", "clipboard-write"] });
await client.close();
