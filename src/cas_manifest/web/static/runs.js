// Keeps the ticked runs in the address, so that they outlast sorting, paging, filtering and Back.
"use strict";

const form = document.getElementById("chosen");
const filter = document.getElementById("filter");
const ticked = () =>
  form ? new FormData(form).getAll("run") : new URLSearchParams(location.search).getAll("run");

function withTicked(address) {
  const url = new URL(address);
  url.searchParams.delete("run");
  for (const name of ticked()) url.searchParams.append("run", name);
  return url;
}

filter?.addEventListener("submit", (event) => {
  event.preventDefault();
  const filled = [...new FormData(filter)].filter(([, value]) => value);
  location.assign(withTicked(`${filter.action}?${new URLSearchParams(filled)}`));
});

if (form) {
  const [all, button, untick] = ["all", "compare", "untick"].map((id) => document.getElementById(id));
  const boxes = [...form.querySelectorAll("tbody input")];
  const update = () => {
    const count = ticked().length;
    const most = Number(form.dataset.most);
    button.disabled = !count || count > most;
    button.textContent = count > most ? `Choose at most ${most}` : `Compare ${count || ""}`;
    untick.hidden = !count;
    all.checked = boxes.every((box) => box.checked);
    all.indeterminate = !all.checked && boxes.some((box) => box.checked);
    history.replaceState(null, "", withTicked(location.href));
    for (const link of document.querySelectorAll('main a[href^="/runs"]')) {
      link.search = withTicked(link.href).search;
      link.setAttribute("href", link.pathname + link.search);
    }
  };
  form.addEventListener("change", (event) => {
    if (event.target === all) for (const box of boxes) box.checked = all.checked;
    update();
  });
  untick.addEventListener("click", () => {
    for (const elsewhere of form.querySelectorAll("[type=hidden]")) elsewhere.remove();
    for (const box of boxes) box.checked = false;
    update();
    all.focus();
  });
  update();
}
