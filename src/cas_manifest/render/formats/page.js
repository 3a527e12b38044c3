// Selecting, searching and the keys. Users' text goes into the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const { cards, arrows } = JSON.parse(byId("data").textContent);
const [panel, search, statusLine] = ["panel", "search", "status"].map(byId);
const RESULTS_TO_LIST = 200;

cards.forEach((card, index) => {
  Object.assign(card, { node: byId(`card${index}`), upstream: [], downstream: [] });
  card.node.setAttribute("tabindex", "0");
  card.node.setAttribute("role", "button");
  card.node.setAttribute("aria-label", [card.title, ...card.alerts, card.brief].join(" ").trim());
  card.node.parentNode.append(card.node); // so that Tab follows the data
});
arrows.forEach((arrow, index) => {
  arrow.node = byId(`arrow${index}`);
  cards[arrow.to].upstream.push({ card: cards[arrow.from], arrow });
  cards[arrow.from].downstream.push({ card: cards[arrow.to], arrow });
});
const cardAt = (target) => cards.find((card) => card.node.contains(target));

// The panel.

function element(tag, text, className) {
  const made = document.createElement(tag);
  made.textContent = text ?? "";
  if (className) made.className = className;
  return made;
}

function button(text, note, action, className) {
  const made = element("button", text, className);
  if (note) made.append(element("small", note));
  made.addEventListener("click", action);
  return made;
}

function link(card, item, label) {
  const note = [label, item.brief || item.id?.slice(0, 12)].filter(Boolean).join(" · ");
  return button(item.title, note, () => {
    select(card, item);
    enlarge(card);
    card.node.focus({ preventScroll: true });
  });
}

function show(parts) {
  panel.replaceChildren(...parts);
  panel.hidden = parts.length === 0;
  panel.scrollTop = 0;
}

function detailsOf(card, item) {
  const facts = element("dl");
  for (const [name, value] of item.facts) facts.append(element("dt", name), element("dd", value));
  const parts = [element("h2", item.title), ...item.alerts.map((text) => element("div", text, "alert"))];
  for (const [id, note] of [[item.id, "copy the id"], [item.valueId, "copy the value's id"]]) {
    if (id) parts.push(button(id, note, () => copy(id), "id"));
  }
  parts.push(facts);
  const section = (heading, links) => links.length && parts.push(element("h3", heading), ...links);
  if (item === card) {
    section("Made from", card.upstream.map((next) => link(next.card, next.card, next.arrow.label)));
    section("Goes into", card.downstream.map((next) => link(next.card, next.card, next.arrow.label)));
    const some = card.members.length < card.count ? `, the first ${card.members.length} of ${card.count}` : "";
    section(`Members${some}`, card.members.map((member) => link(card, member)));
  } else {
    const links = (neighbours) => neighbours.flatMap(([id, label]) => {
      const entry = entriesById.get(id);
      return entry ? [link(entry.card, entry.item, label)] : [];
    });
    section("Made from", links(item.upstream));
    section("Goes into", links(item.downstream));
    section("One of", [link(card, card)]);
  }
  for (const [type, fields] of item.manifests) {
    const block = element("details");
    block.open = true;
    block.append(element("summary", `Fields of ${type}`), element("pre", fields));
    parts.push(block);
  }
  return parts;
}

async function copy(id) {
  const copied = await navigator.clipboard?.writeText(id).then(() => true, () => false);
  statusLine.textContent = copied || copyWithoutPermission(id)
    ? `Copied the id ${id.slice(0, 12)}…`
    : "The browser did not allow copying.";
}

// A page that is served over plain HTTP has no clipboard API.
function copyWithoutPermission(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

// Selecting and searching.

/** Gives each card or arrow in `marks` its class, and dims the others. */
function highlight(marks) {
  for (const each of [...cards, ...arrows]) {
    each.node.classList.remove("selected", "upstream", "downstream", "match", "dimmed");
    if (marks) each.node.classList.add(marks.get(each) ?? "dimmed");
  }
}

function select(card, item = card) {
  const marks = new Map([[card, "selected"]]);
  for (const side of ["upstream", "downstream"]) {
    const reached = new Set([card]);
    for (const each of reached) {
      for (const next of each[side]) {
        marks.set(next.card, side).set(next.arrow, side);
        reached.add(next.card);
      }
    }
  }
  highlight(marks);
  show(detailsOf(card, item));
  reveal(card);
  statusLine.textContent = "";
  if (item.id) copy(item.id);
}

function clear() {
  search.value = statusLine.textContent = "";
  highlight(null);
  show([]);
}

const entries = cards.flatMap((card) => [card, ...card.members].map((item) => {
  const words = [item.title, item.id, item.valueId, ...item.alerts, ...item.facts.map((fact) => fact.join("="))];
  return { card, item, text: words.join(" ").toLowerCase() };
}));
const entriesById = new Map(entries.map((entry) => [entry.item.id, entry]));

function find() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length === 0) return clear();
  const found = entries.filter(({ text }) => words.every((word) => text.includes(word)));
  const unlisted = cards.reduce((sum, card) => sum + card.count - card.members.length, 0);
  statusLine.textContent = `${found.length} ${found.length === 1 ? "match" : "matches"}`;
  highlight(new Map(found.map(({ card }) => [card, "match"])));
  show([
    element("h2", statusLine.textContent),
    ...found.slice(0, RESULTS_TO_LIST).map(({ card, item }) => link(card, item)),
    ...(found.length > RESULTS_TO_LIST ? [element("p", "Type more to see the rest.")] : []),
    ...(unlisted ? [element("p", `${unlisted} members of large groups are not on this page.`)] : []),
  ]);
}

search.addEventListener("input", find);
search.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  find();
  panel.querySelector("button")?.[event.key === "Enter" ? "click" : "focus"]();
});
canvas.addEventListener("click", (event) => {
  if (travelled > 4) return;
  const card = cardAt(event.target);
  if (card) select(card);
  else clear();
});
canvas.addEventListener("focusin", (event) => {
  const card = cardAt(event.target);
  if (card?.node.matches(":focus-visible")) enlarge(card);
});

// Buttons and keys.

const ARROW_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Left and right follow the arrows. Up and down go to the nearest card that way. */
function neighbour(card, right, down) {
  const from = centreOf(card.node);
  const offset = (other) => {
    const to = centreOf(other.node);
    return { x: to.x - from.x, y: to.y - from.y };
  };
  const candidates = right
    ? card[right > 0 ? "downstream" : "upstream"].map((next) => next.card)
    : cards.filter((other) => offset(other).y * down > 1);
  const distance = (other) => Math.hypot(offset(other).x * 3, offset(other).y);
  return candidates.sort((one, other) => distance(one) - distance(other))[0];
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

const zoomIn = () => zoom(1.3);
const zoomOut = () => zoom(1 / 1.3);
const SHORTCUTS = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fit, "/": () => search.select() };

for (const [id, action] of Object.entries({ "zoom-in": zoomIn, "zoom-out": zoomOut, fit, theme: switchTheme })) {
  byId(id).addEventListener("click", action);
}
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const card = cardAt(event.target);
  if (event.key === "Escape") {
    clear();
    if (!card) canvas.focus();
  } else if (event.target === search) {
    return;
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    if (event.key === "/") search.focus();
    SHORTCUTS[event.key]();
  } else if (card && (event.key === "Enter" || event.key === " ")) {
    select(card);
  } else if (event.key in ARROW_KEYS && canvas.contains(event.target)) {
    const [right, down] = ARROW_KEYS[event.key];
    if (card && !event.shiftKey) neighbour(card, right, down)?.node.focus({ preventScroll: true });
    else pan(right * 80, down * 80);
  } else {
    return;
  }
  event.preventDefault();
});

look();
