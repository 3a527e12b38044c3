// Selecting, and the buttons and keys. This is the last part of the page's one script.

const [search, statusLine] = ["search", "status"].map(byId);

cards.forEach((card) => {
  Object.assign(card, { upstream: [], downstream: [] });
  const label = [card.title, ...card.alerts, ...card.badges.map(([, words]) => words), brief(card)];
  card.node.setAttribute("tabindex", "0");
  card.node.setAttribute("role", "button");
  card.node.setAttribute("aria-label", label.join(" ").trim());
  card.node.parentNode.append(card.node); // so that Tab follows the data
});
arrows.forEach((arrow, index) => {
  arrow.node = byId(`arrow${index}`);
  cards[arrow.to].upstream.push({ card: cards[arrow.from], arrow });
  cards[arrow.from].downstream.push({ card: cards[arrow.to], arrow });
});
const cardAt = (target) => cards.find((card) => card.node.contains(target));

/** Gives each card or arrow in `marks` its class, and dims the others. */
function highlight(marks) {
  for (const part of [...cards, ...arrows]) {
    part.node.classList.remove("selected", "upstream", "downstream", "match", "dimmed");
    if (marks) part.node.classList.add(marks.get(part) ?? "dimmed");
  }
}

function select(item) {
  const { card } = item;
  const marks = new Map([[card, "selected"]]);
  for (const side of ["upstream", "downstream"]) {
    const reached = new Set([card]);
    for (const last of reached) {
      for (const next of last[side]) {
        marks.set(next.card, side).set(next.arrow, side);
        reached.add(next.card);
      }
    }
  }
  highlight(marks);
  showDetails(item);
  statusLine.textContent = "";
}

function clear() {
  search.value = statusLine.textContent = "";
  highlight(null);
  panel.hidden = true;
  panel.classList.remove("flipped");
}

function find() {
  if (!search.value.trim()) return clear();
  const found = itemsMatching(search.value);
  highlight(new Map(found.map(({ item }) => [item.card, "match"])));
  showResults(found);
  statusLine.textContent = panel.querySelector("h2").textContent;
}

search.addEventListener("input", find);
search.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  find();
  panel.querySelector(".link")?.[event.key === "Enter" ? "click" : "focus"]();
});
canvas.addEventListener("click", (event) => {
  if (isDragging() || event.detail > 1) return; // A double click does what its first click did.
  const card = cardAt(event.target);
  if (!card) return clear();
  select(card);
  keepPanelOff(event.clientX, event.clientY);
});
canvas.addEventListener("focusin", (event) => {
  const card = cardAt(event.target);
  if (card?.node.matches(":focus-visible")) bringIntoView(card);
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
const BUTTONS = { "zoom-in": zoomIn, "zoom-out": zoomOut, fit, theme: switchTheme, close: clear };

for (const [id, action] of Object.entries(BUTTONS)) byId(id).addEventListener("click", action);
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
    // In `casm ui`, Enter on the selected card opens its page.
    if (event.key === "Enter" && card.node.matches(".selected")) panel.querySelector(".open")?.click();
    select(card);
    bringIntoView(card);
  } else if (event.key in ARROW_KEYS && canvas.contains(event.target)) {
    const [right, down] = ARROW_KEYS[event.key];
    if (card && !event.shiftKey) neighbour(card, right, down)?.node.focus({ preventScroll: true });
    else pan(right * 80, down * 80);
  } else {
    return;
  }
  event.preventDefault();
});

// In `casm ui`, the page around this one has the title and sets the theme.
if (address) document.querySelector("h1").hidden = byId("theme").hidden = true;
// The legend names only what this picture has.
for (const key of document.querySelectorAll(".key")) key.hidden = !svg.querySelector(`.fill-${key.classList[1]}-fill`);
openAt(cards.find((card) => card.root) ?? cards.at(-1));
