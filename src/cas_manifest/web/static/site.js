// What every screen has: `/` for the search field, and buttons that copy a command.
"use strict";

addEventListener("keydown", (event) => {
  const typing = event.target.closest?.("input:not([type=checkbox], [type=range]), textarea, select");
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !typing && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});

addEventListener("click", async (event) => {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  const copying = navigator.clipboard.writeText(code.textContent);
  button.textContent = await copying.then(() => "Copied", () => "Selected");
  setTimeout(() => (button.textContent = "Copy"), 1500);
});
