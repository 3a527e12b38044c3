// Users' text reaches the page through textContent and attributes only, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const { cards, arrows } = JSON.parse(byId("data").textContent);
const [canvas, panel, search, statusLine] = ["canvas", "panel", "search", "status"].map(byId);
const svg = canvas.querySelector("svg");
const RESULTS_TO_LIST = 200;
const SMALLEST_LEGIBLE_SCALE = 0.7;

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

// Panning and zooming. The camera holds the point at the centre, and the pixels to a unit.

const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
const camera = { x: 0, y: 0, scale: 1, fitted: true };
const scaleThatFits = () =>
  Math.min(canvas.clientWidth / whole.width, canvas.clientHeight / whole.height, 1.5) || 1;

function look() {
  if (camera.fitted) {
    Object.assign(camera, { x: whole.width / 2, y: whole.height / 2, scale: scaleThatFits() });
  }
  const [width, height] = [canvas.clientWidth / camera.scale, canvas.clientHeight / camera.scale];
  svg.setAttribute("viewBox", [camera.x - width / 2, camera.y - height / 2, width, height].join(" "));
}

function fit() {
  camera.fitted = true;
  look();
}

function pan(right, down) {
  camera.x += right / camera.scale;
  camera.y += down / camera.scale;
  camera.fitted = false;
  look();
}

function centreOf(element) {
  const box = element.getBoundingClientRect();
  return { x: box.x + box.width / 2, y: box.y + box.height / 2 };
}

function zoom(factor, around = centreOf(canvas)) {
  const centre = centreOf(canvas);
  pan(around.x - centre.x, around.y - centre.y);
  camera.scale = Math.min(Math.max(camera.scale * factor, scaleThatFits() / 2), 6);
  pan(centre.x - around.x, centre.y - around.y);
}

function reveal(card) {
  look();
  const [box, frame] = [card.node, canvas].map((each) => each.getBoundingClientRect());
  const outside = (low, high) => Math.min(box[low] - frame[low], 0) || Math.max(box[high] - frame[high], 0);
  const [right, down] = [outside("left", "right"), outside("top", "bottom")];
  if (right || down) pan(right + Math.sign(right) * 40, down + Math.sign(down) * 40);
}

/** Like `reveal`, and near enough to read. */
function enlarge(card) {
  if (camera.scale < SMALLEST_LEGIBLE_SCALE) zoom(1 / camera.scale, centreOf(card.node));
  reveal(card);
}

const pointers = new Map();
let travelled = 0;

canvas.addEventListener("pointerdown", (event) => {
  if (event.button === 0) pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  travelled = 0;
});
addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const now = { x: event.clientX, y: event.clientY };
  const distance = (from, to) => Math.hypot(from.x - to.x, from.y - to.y);
  const otherFinger = [...pointers.values()].find((each) => each !== before);
  pointers.set(event.pointerId, now);
  travelled += distance(before, now);
  if (otherFinger) zoom(distance(now, otherFinger) / (distance(before, otherFinger) || 1), otherFinger);
  else pan(before.x - now.x, before.y - now.y);
});
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, (event) => pointers.delete(event.pointerId));
}
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), { x: event.clientX, y: event.clientY });
}, { passive: false });
new ResizeObserver(look).observe(canvas);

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
