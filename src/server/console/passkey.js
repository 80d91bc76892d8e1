// Enrols a passkey, or signs a gate's challenge with one. The server keeps nothing of either.
const encode = (buffer) =>
  btoa(String.fromCharCode(...new Uint8Array(buffer)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
const decode = (text) => Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
const random = (length) => crypto.getRandomValues(new Uint8Array(length));

// The CBOR item at the start of the bytes, which are consumed. An attestation has only numbers, strings, lists and maps.
function readCbor(bytes) {
  const [head] = bytes.splice(0, 1);
  const [type, info] = [head >> 5, head & 31];
  const size = info < 24 ? info : bytes.splice(0, 2 ** (info - 24)).reduce((sum, byte) => sum * 256 + byte, 0);
  if (type < 2) return type === 0 ? size : -1 - size;
  if (type < 4) return type === 2 ? bytes.splice(0, size) : String.fromCharCode(...bytes.splice(0, size));
  if (type === 4) return Array.from({ length: size }, () => readCbor(bytes));
  return type === 5 ? new Map(Array.from({ length: size }, () => [readCbor(bytes), readCbor(bytes)])) : null;
}

// Some password managers fail at getPublicKey(). The key is in the attestation too (WebAuthn Level 3, §6.5.1).
async function publicKeyOf(response) {
  try {
    const key = response.getPublicKey();
    if (key?.byteLength) return key;
  } catch {
    // The attestation is read instead.
  }
  const data = readCbor([...new Uint8Array(response.attestationObject)])?.get?.("authData") ?? [];
  const key = readCbor(data.slice(55 + data[53] * 256 + data[54]));
  const part = (label) => encode(key.get(label));
  const exported = async (jwk, algorithm) => crypto.subtle.exportKey("spki", await crypto.subtle.importKey("jwk", jwk, algorithm, true, ["verify"]));
  switch (key?.get?.(3)) {
    case -7:
      return exported({ kty: "EC", crv: "P-256", x: part(-2), y: part(-3) }, { name: "ECDSA", namedCurve: "P-256" });
    case -8:
      // Not every browser can import such a key. Its header is always the same.
      return [...decode("MCowBQYDK2VwAyEA"), ...key.get(-2)];
    case -257:
      return exported({ kty: "RSA", n: part(-1), e: part(-2) }, { name: "RSASSA-PKCS1-v1_5", hash: "SHA-256" });
    default:
      throw new Error("this browser or password manager does not give the passkey's public key. Create it with another.");
  }
}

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
  const key = await publicKeyOf(response);
  enrolled = encode(rawId);
  const line = `passkey ${location.origin} ${enrolled} ${encode(key)} ${label}`.trim();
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
