// What every screen has: `/` for search, buttons that copy a command, and parts that load later.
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

async function load(placeholder) {
  let reason = "casm ui does not answer. Is it still running?";
  const response = await fetch(placeholder.dataset.load).catch(() => null);
  const text = await response?.text().catch(() => null);
  if (text) {
    const parts = new DOMParser().parseFromString(text, "text/html");
    if (response.ok) {
      for (const part of [...parts.body.children]) document.getElementById(part.id)?.replaceWith(part);
      return;
    }
    reason = parts.getElementById("error")?.textContent ?? response.statusText;
  }
  placeholder.className = "notice bad";
  placeholder.textContent = reason;
}

// One after another, so that the first is not slowed by the work for the second.
(async () => {
  for (const placeholder of document.querySelectorAll("[data-load]")) await load(placeholder);
})();

// Fetches the page again and again, and takes from it what a running command has printed.
async function follow(shown) {
  const isInUse = document.hidden || !getSelection().isCollapsed;
  const response = isInUse ? null : await fetch(location.href).catch(() => null);
  if (response?.status === 404) return document.getElementById("ended").removeAttribute("hidden");
  const text = (await response?.text().catch(() => null)) ?? "";
  const fresh = new DOMParser().parseFromString(text, "text/html").getElementById(shown.id);
  if (fresh && fresh.textContent !== shown.textContent) {
    const [old, listing] = [shown, fresh].map((part) => part.querySelector("pre"));
    const [left, hadFocus] = [old?.scrollLeft, old === document.activeElement];
    const wasAtEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 4;
    shown.replaceChildren(...fresh.childNodes);
    listing?.scrollTo({ left });
    if (hadFocus) listing?.focus({ preventScroll: true });
    if (wasAtEnd) scrollTo({ top: document.documentElement.scrollHeight });
  }
  setTimeout(follow, 2000, shown);
}

for (const part of document.querySelectorAll("[data-grows]")) setTimeout(follow, 2000, part);
