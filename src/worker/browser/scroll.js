// Runs in the page, with an element or the window as `this`. Where the page itself cannot scroll, what is in the middle
// of the screen does.
// oxlint-disable-next-line no-unused-vars
function scrollContent(pixels) {
  const page = document.scrollingElement;
  const overflows = (box) => box.scrollHeight > box.clientHeight;
  let box = this;
  if (this === window) box = overflows(page) ? page : document.elementFromPoint(innerWidth / 2, innerHeight / 2);
  while (box && box !== page && !(overflows(box) && /auto|scroll/.test(getComputedStyle(box).overflowY))) box = box.parentElement;
  (box ?? page).scrollBy({ top: pixels, behavior: "instant" });
}
