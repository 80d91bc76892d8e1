// Local times, pages that refresh themselves, and buttons that a second tap cannot press by accident.
const STEADY_MS = 1000;

function localize(root) {
  const today = new Date();
  for (const element of root.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const day = time.toDateString() === today.toDateString() ? {} : { month: "short", day: "numeric" };
    const year = time.getFullYear() === today.getFullYear() ? undefined : "numeric";
    const second = element.closest("[data-seconds]") ? "2-digit" : undefined;
    element.textContent = time.toLocaleString([], { ...day, year, hour: "numeric", minute: "2-digit", second });
  }
}

// What the server last sent for each part. A part that it sends again unchanged is left alone, with whatever was typed in it.
const sent = new WeakMap();
const regions = (root) => [...root.querySelectorAll("[data-live]")];
const remember = (region) => [...region.children].forEach((part) => sent.set(part, part.outerHTML));

function update(region, fresh) {
  remember(fresh);
  localize(fresh);
  const [old, parts] = [[...region.children], [...fresh.children]];
  const focused = document.activeElement.getAttribute("href");
  const isAtEnd = scrollY > 0 && innerHeight + scrollY >= document.body.scrollHeight - 100;
  parts.forEach((part, index) => {
    const isSelected = old[index] && !getSelection().isCollapsed && getSelection().containsNode(old[index], true);
    if (!old[index]) region.append(part);
    else if (sent.get(old[index]) !== sent.get(part) && !(isSelected && fresh.dataset.refresh)) old[index].replaceWith(part);
  });
  old.slice(parts.length).forEach((part) => part.remove());
  region.dataset.refresh = fresh.dataset.refresh ?? "";
  if (focused && document.activeElement === document.body) {
    region.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
  if (isAtEnd && region.querySelector(".output")) scrollTo(0, document.body.scrollHeight);
}

async function refresh() {
  const shown = document.querySelector("[data-state]")?.dataset.state ?? "page";
  const response = await fetch(location.href, { headers: { "x-shown": shown }, signal: AbortSignal.timeout(60000) });
  if (response.status === 204) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (page.querySelector("[name=password]")) return location.replace(location.pathname + location.search);
  if (regions(page).length === 0) throw new Error("This is no page of the server's.");
  document.title = page.title;
  regions(page).forEach((fresh) => update(document.getElementById(fresh.id), fresh));
  document.dispatchEvent(new Event("refreshed"));
}

async function follow() {
  while (document.getElementById("page").dataset.refresh) {
    await new Promise((resolve) => setTimeout(resolve, document.getElementById("page").dataset.refresh));
    if (document.hidden) continue;
    document.getElementById("stale").hidden = await refresh().then(
      () => true,
      () => false,
    );
  }
}

// The tap that opened a question must not answer it too.
for (const button of document.querySelectorAll(".question button")) {
  button.disabled = true;
  setTimeout(() => (button.disabled = false), STEADY_MS);
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.elements.until) form.elements.until_ms.value = new Date(form.elements.until.value).getTime() + 60000 || "";
  if (form.method !== "post") return;
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  setTimeout(() => (form.ariaBusy = null), 5 * STEADY_MS);
});

regions(document).forEach(remember);
localize(document);
follow();
