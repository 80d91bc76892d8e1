document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const [form, request] = [event.target, new XMLHttpRequest()];
  const [button, progress, status] = ["button", "progress", "#status"].map((selector) => document.querySelector(selector));
  button.disabled = true;
  progress.hidden = false;
  status.textContent = "Uploading…";
  request.upload.addEventListener("progress", ({ loaded, total }) => (progress.value = loaded / (total || 1)));
  request.addEventListener("loadend", () => {
    form.hidden = button.disabled = request.status === 200;
    progress.hidden = true;
    status.className = request.status === 200 ? "said" : "problem";
    status.textContent = request.responseText || "The connection broke off. Try again.";
  });
  request.open("PUT", location.href);
  request.send(form.elements.file.files[0]);
});
