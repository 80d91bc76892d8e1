// Enrols a passkey, or signs a gate's challenge with one. The server keeps nothing of either.
const encode = (buffer) =>
  btoa(String.fromCharCode(...new Uint8Array(buffer)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
const decode = (text) => Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
const random = (length) => crypto.getRandomValues(new Uint8Array(length));

// The buttons can come with a refresh of the page.
function onClick(selector, handle) {
  document.addEventListener("click", async ({ target }) => {
    const [button, problem] = [target.closest(selector), document.getElementById("problem")];
    if (!button) return;
    button.disabled = problem.hidden = true;
    try {
      await handle(button);
    } catch (error) {
      problem.textContent = `That did not work: ${error.message}`;
      problem.hidden = false;
    }
    button.disabled = Boolean(button.form?.ariaBusy);
  });
}

let enrolled;
function showWhetherListed() {
  if (!enrolled) return;
  const isListed = Boolean(document.querySelector(`[data-credential="${enrolled}"]`));
  document.getElementById("listed").hidden = !isListed;
  document.getElementById("unlisted").hidden = isListed;
}
document.addEventListener("refreshed", showWhetherListed);

onClick("[data-copy]", async (button) => {
  await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
  button.textContent = "Copied";
});

onClick("#enrol", async () => {
  const { rawId, response } = await navigator.credentials.create({
    publicKey: {
      rp: { name: "mcp-sandbox" },
      user: { id: random(16), name: `approver@${location.hostname}`, displayName: "Deploy approver" },
      challenge: random(32),
      pubKeyCredParams: [-7, -8, -257].map((alg) => ({ type: "public-key", alg })),
      authenticatorSelection: { userVerification: "required", residentKey: "preferred" },
    },
  });
  // Nothing in the name may mean anything in a string of TOML or Nix.
  const label = document.getElementById("label").value.replace(/[^\p{L}\p{N} .'-]/gu, "");
  enrolled = encode(rawId);
  const line = `passkey ${location.origin} ${enrolled} ${encode(response.getPublicKey())} ${label}`.trim();
  document.getElementById("toml").textContent = `approvers = [\n  "${line}",\n]\n`;
  document.getElementById("nix").textContent = `services.mcp-sandbox.gate.approvers = [\n  "${line}"\n];\n`;
  document.getElementById("enrolled").hidden = false;
  showWhetherListed();
});

onClick("[data-challenge]", async ({ form, value, dataset }) => {
  const { rawId, response } = await navigator.credentials.get({
    publicKey: {
      challenge: decode(dataset.challenge),
      allowCredentials: form.dataset.credentials.split(" ").map((id) => ({ type: "public-key", id: decode(id) })),
      userVerification: "required",
    },
  });
  form.elements.decision.value = value;
  form.elements.credential.value = encode(rawId);
  form.elements.authenticator_data.value = encode(response.authenticatorData);
  form.elements.client_data.value = encode(response.clientDataJSON);
  form.elements.signature.value = encode(response.signature);
  form.requestSubmit();
});
