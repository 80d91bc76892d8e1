document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const status = document.getElementById("status");
  status.textContent = "Uploading…";
  try {
    const response = await fetch(location.href, { method: "PUT", body: event.target.elements.file.files[0] });
    status.textContent = await response.text();
    event.target.hidden = response.ok;
  } catch (error) {
    status.textContent = `The upload failed: ${error.message}`;
  }
});
