// Enrols a passkey, or signs a gate's challenge with one. The server keeps nothing of either.
const encode = (buffer) =>
  btoa(String.fromCharCode(...new Uint8Array(buffer)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
const decode = (text) => Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
const random = (length) => crypto.getRandomValues(new Uint8Array(length));

function onClick(selector, handle) {
  for (const button of document.querySelectorAll(selector)) {
    button.addEventListener("click", async () => {
      const problem = document.getElementById("problem");
      problem.hidden = true;
      try {
        await handle(button);
      } catch (error) {
        problem.textContent = `The passkey was not used: ${error.message}`;
        problem.hidden = false;
      }
    });
  }
}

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
  const line = `passkey ${location.origin} ${encode(rawId)} ${encode(response.getPublicKey())}`;
  document.getElementById("line").textContent = line;
  document.getElementById("enrolled").hidden = false;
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
  form.submit();
});
