// Keys for the review. Every page works without them, by its buttons.
"use strict";

let isLeaving = false;  // a key that is pressed twice must not act on the next message unseen
document.addEventListener("submit", () => { isLeaving = true; });
window.addEventListener("pageshow", () => { isLeaving = false; });

document.addEventListener("keydown", (event) => {
  const card = event.target.closest("[data-keys]");
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") card?.focus();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey || isLeaving || !/^[a-z0-9]$/.test(event.key)) return;
  const step = { j: 1, k: -1 }[event.key];
  if (step) {
    const cards = [...document.querySelectorAll("[data-keys]")];
    (card ? cards[cards.indexOf(card) + step] : cards[0])?.focus();
    return;
  }
  const control = (event.key === "u" ? document : card)?.querySelector(`[data-key="${event.key}"]`);
  if (!control || event.repeat) return;
  event.preventDefault();
  if (control.matches("button")) control.click();
  else control.focus();
});
