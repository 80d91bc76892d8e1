const [form, button, progress, message] = ["form", "button", "progress", "#status"].map((selector) => document.querySelector(selector));

// The agent may have created or changed the file since this page was loaded. If so, this asks anew, and returns true.
async function askAboutNewFile() {
  const page = await fetch(location.href, { cache: "no-store" }).then((response) => response.text(), () => "");
  const [shown, current] = [document, new DOMParser().parseFromString(page, "text/html")].map((root) => root.querySelector("#existing"));
  if (!current || current.dataset.version === shown.dataset.version) return false;
  shown.replaceWith(current);
  if (form.reportValidity()) return false;
  show("problem", "A file of that name has been created or changed meanwhile. Nothing was uploaded.");
  return true;
}

function show(kind, text) {
  form.hidden = button.disabled = kind === "said";
  progress.hidden = true;
  message.className = kind;
  message.textContent = text;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  button.disabled = true;
  if (await askAboutNewFile()) return;
  progress.hidden = false;
  message.className = "";
  message.textContent = "Uploading…";
  const request = new XMLHttpRequest();
  request.upload.addEventListener("progress", ({ loaded, total }) => (progress.value = loaded / (total || 1)));
  request.addEventListener("loadend", async () => {
    if (request.status === 409 && (await askAboutNewFile())) return;
    show(request.status === 200 ? "said" : "problem", request.responseText || "The connection broke off. Try again.");
  });
  request.open("PUT", `${location.pathname}?replace=${encodeURIComponent(document.querySelector("#existing").dataset.version)}`);
  request.send(form.elements.file.files[0]);
});
