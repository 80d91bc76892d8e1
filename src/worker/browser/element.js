// Runs in the page, with an element as `this`. `Step` in element.rs lists the steps.
// What it throws is for the agent to read.
// oxlint-disable-next-line no-unused-vars
function act(step, text) {
  const describe = (element) =>
    `<${element.localName}${element.id ? `#${element.id}` : [...element.classList].slice(0, 2).map((name) => `.${name}`).join("")}>`;
  const announce = (field) => {
    field.dispatchEvent(new Event("input", { bubbles: true, composed: true }));
    field.dispatchEvent(new Event("change", { bubbles: true }));
  };
  const field = this.control ?? this;
  if (!this.isConnected) throw "It is no longer on the page.";
  if (step === "scroll_into_view") return this.scrollIntoView({ block: "center", behavior: "instant" });
  if (step === "check_visible") {
    if (this.getClientRects().length === 0 || !this.checkVisibility({ visibilityProperty: true })) throw `${describe(this)} is not visible.`;
    return;
  }
  if (field.matches(":disabled, [aria-disabled=true]")) throw `${describe(field)} is disabled.`;

  if (step === "prepare_click") {
    // A styled checkbox is often hidden behind its label.
    if (this.labels?.length && this.getBoundingClientRect().width <= 1) return act.call(this.labels[0], "prepare_click");
    act.call(this, "check_visible");
    this.scrollIntoViewIfNeeded();
    const view = this.ownerDocument.defaultView;
    const { left, right, top, bottom } = [...this.getClientRects()].find((box) => box.width && box.height) ?? this.getBoundingClientRect();
    const middle = (start, end, limit) => (Math.max(start, 0) + Math.min(end, limit)) / 2;
    const hit = this.getRootNode().elementFromPoint(middle(left, right, view.innerWidth), middle(top, bottom, view.innerHeight));
    const isOwn = hit && (this.contains(hit) || hit.closest("label")?.control === this || hit.contains(this.getRootNode().host));
    if (!isOwn) throw `${describe(this)} is ${hit ? `covered by ${describe(hit)}` : "outside the screen"}.`;
    return this;
  }

  if (step === "select") {
    if (field.localName !== "select") throw `${describe(field)} is not a <select>. Click it, and then one of its options.`;
    const options = [...field.options].filter((option) => !option.disabled);
    const chosen = options.find(({ label }) => label.trim() === text.trim()) ?? options.find(({ value }) => value === text);
    if (!chosen) throw `It has no such option. It has: ${options.slice(0, 25).map(({ label }) => JSON.stringify(label)).join(", ")}.`;
    chosen.selected = true;
    return announce(field);
  }

  // The remaining step is "prepare_typing". The result says how the text gets into the field.
  if (field.type === "file") return "file";
  const isField = field.matches("textarea, input:not([type=checkbox], [type=radio], [type=submit], [type=button], [type=reset], [type=image])");
  if (!isField && !field.isContentEditable) throw `${describe(field)} takes no text.`;
  if (field.readOnly) throw `${describe(field)} is read-only.`;
  act.call(field, "check_visible");
  field.focus();
  if (["date", "time", "datetime-local", "month", "week", "color", "range"].includes(field.type)) {
    // React takes no notice of a value that is set on the element itself.
    const { set } = Object.getOwnPropertyDescriptor(Object.getPrototypeOf(field), "value");
    const before = field.value;
    set.call(field, text);
    if (field.type === "range" ? Number(field.value) !== Number(text) : field.value !== text.toLowerCase() && field.value !== text) {
      set.call(field, before);
      const examples = { date: "2030-12-31", time: "23:59", "datetime-local": "2030-12-31T23:59", month: "2030-12", week: "2030-W52", color: "#ff8800" };
      throw `It takes a value like ${examples[field.type] ?? `${field.min || 0} to ${field.max || 100}, in steps of ${field.step || 1}`}.`;
    }
    // A slider may report only when a key or a button is let go. So a key makes its last step.
    const key = field.type === "range" && field.step !== "any" && (Number(text) > Number(field.min || 0) ? "ArrowUp" : "ArrowDown");
    if (key) field.stepUp(key === "ArrowUp" ? -1 : 1);
    announce(field);
    return key || undefined;
  }
  if (field.type === "number" && Number.isNaN(Number(text))) throw "That field takes only a number.";
  if (field.getRootNode().activeElement !== field && !field.isContentEditable) throw `${describe(field)} cannot get the focus. A dialog may be open.`;
  if (isField) field.select();
  else field.ownerDocument.getSelection().selectAllChildren(field);
  return "keyboard";
}
