// The panel of details. Users' text goes into the page as text, never as markup.

const RESULTS_AT_FIRST = 200;
const FILES_SHOWN_UNASKED = 20;
const HEADINGS = { note: "Notes", metric: "Metrics", param: "Parameters", field: "Fields", fact: "Facts" };
const inNaturalOrder = new Intl.Collator("en", { numeric: true }).compare;
const withCommas = (number) => number.toLocaleString("en");

function element(tag, content = [], className = "") {
  const made = document.createElement(tag);
  made.append(...[content].flat());
  if (className) made.className = className;
  return made;
}

function button(content, action, className) {
  const made = element("button", content, className);
  made.addEventListener("click", action);
  return made;
}

function show(title, parts) {
  panel.querySelector("h2").textContent = title;
  byId("details").replaceChildren(...parts);
  panel.hidden = false;
  byId("details").scrollTo(0, 0);
}

// Links to other cards and members.

const columnKey = (value) => `${value.kind} ${value.name}`;
const settingsOf = (item) => item.values.filter(({ kind }) => kind !== "fact");

/** For each metric or parameter that differs among a group's members, each member's value. */
function differences(group) {
  if (group.differences) return group.differences;
  const columns = new Map();
  for (const kind of ["metric", "param", "field", "note"]) {
    for (const member of group.members) {
      for (const value of member.values.filter((value) => value.kind === kind)) {
        if (!columns.has(columnKey(value))) columns.set(columnKey(value), new Map());
        columns.get(columnKey(value)).set(member, value);
      }
    }
  }
  const differs = ([, column]) => new Set(group.members.map((member) => column.get(member)?.text)).size > 1;
  return (group.differences = new Map([...columns].filter(differs)));
}

/** The few values that tell an item from its kin, starting with `first`. */
function brief(item, first = []) {
  const telling = (value) => (item === item.card ? value.own : differences(item.card).has(columnKey(value)));
  const values = [...new Set([...first, ...settingsOf(item).filter(telling)])].slice(0, Math.max(3, first.length));
  return values.map(({ name, rounded }) => `${name}=${rounded}`).join("  ");
}

function opener(item, content, className) {
  return button(content, (event) => {
    if (event.detail > 1) return; // The second click of a double click lands on a link that has just appeared.
    select(item);
    bringIntoView(item.card);
    item.card.node.focus({ preventScroll: true });
  }, className);
}

function link(item, label, compared) {
  const note = [label, brief(item, compared) || item.id?.slice(0, 12)].filter(Boolean).join(" · ");
  return opener(item, [item.title, element("small", note)], "link");
}

function neighbourLinks(item, side) {
  if (item === item.card) return item[side].map(({ card, arrow }) => link(card, arrow.label));
  const { listed, count } = item[side === "upstream" ? "sources" : "targets"];
  const links = listed.map(([id, label]) => link(itemsById.get(id), label));
  const more = count - links.length;
  return more ? [...links, element("p", `${withCommas(more)} more: \`casm lineage\` of this id lists them.`)] : links;
}

// A group's members.

/** Numbers come first, then words, then members with no value, whichever way it sorts. */
function compareCells(one, other, direction) {
  const rank = (cell) => (!cell ? 2 : Number.isNaN(cell.number) ? 1 : 0);
  if (rank(one) !== rank(other) || !one) return rank(one) - rank(other);
  return direction * (rank(one) ? inNaturalOrder(one.text, other.text) : one.number - other.number || 0);
}

function memberTable({ members, card }) {
  const varies = (textOf) => new Set(members.map(textOf)).size > 1;
  const wordColumn = (name, textOf) => ({
    name,
    cells: new Map(members.map((member) => [member, { text: textOf(member), number: NaN }])),
  });
  const stateOf = (member) => [...member.alerts, ...member.badges.map(([, words]) => words)].join(", ").toLowerCase();
  const titlesVary = varies((member) => member.title);
  const columns = [
    wordColumn("member", (member) => (titlesVary ? member.title : member.id.slice(0, 12))),
    ...[...differences(card).values()].map((cells) => ({ ...cells.values().next().value, cells })),
    ...(varies(stateOf) ? [wordColumn("state", stateOf)] : []),
  ];
  const rows = new Map(members.map((member) => [member, element("tr", columns.map(({ cells, kind }, index) => {
    const { text = "", rounded = text } = cells.get(member) ?? {};
    return Object.assign(element("td", index ? rounded : opener(member, text), kind), { title: text });
  }))]));
  const body = element("tbody", [...rows.values()]);
  const headers = columns.map(({ name, cells, kind }, index) => element("th", button(name, () => {
    const direction = headers[index].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[index].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const sorted = members.toSorted((one, other) => compareCells(cells.get(one), cells.get(other), direction));
    body.replaceChildren(...sorted.map((member) => rows.get(member)));
  }), kind));
  return element("div", element("table", [element("thead", element("tr", headers)), body]), "members");
}

function membersOf(group) {
  const unlisted = group.count - group.members.length;
  const scored = group.members.some((member) => member.values.some(({ kind }) => kind === "metric"));
  const note = `${withCommas(unlisted)} of ${withCommas(group.count)} are not on this page.`
    + (scored ? " The highest and lowest by each metric are." : "");
  return [...(unlisted ? [element("p", note)] : []), memberTable(group)];
}

// One item.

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

function idRow(label, id, hint) {
  const copier = button("Copy", (event) => event.detail > 1 || copy(id));
  copier.setAttribute("aria-label", hint);
  return element("div", [element("span", label), element("code", id), copier], "id");
}

const foldable = (heading, content, open = false) =>
  Object.assign(element("details", [element("summary", heading), content]), { open });

function showDetails(item) {
  const parts = [
    ...item.alerts.map((text) => element("div", text, "alert")),
    ...item.badges.map(([look, words]) => element("span", words, `badge ${look}`)),
    ...item.causes.slice(0, 3).map((cause) => element("p", cause, "cause")),
  ];
  const section = (heading, content) => content.length && parts.push(element("h3", heading), ...content);
  if (item.causes.length > 3) parts.push(element("p", "Its members show the other causes."));
  if (item.id && address) {
    const href = address + encodeURIComponent(item.id);
    parts.push(Object.assign(element("a", "Open its page", "open"), { href, target: "_top" }));
  }
  if (item.id) parts.push(idRow("id", item.id, "Copy the id"));
  if (item.valueId) parts.push(idRow("value", item.valueId, "Copy the value's id"));
  if (item.count) section("Members", membersOf(item));
  for (const [kind, heading] of Object.entries(HEADINGS)) {
    const pairs = item.values.filter((value) => value.kind === kind)
      .flatMap(({ name, text }) => [element("dt", name), element("dd", text)]);
    if (pairs.length) section(heading, [element("dl", pairs, kind)]);
  }
  section("Made from", neighbourLinks(item, "upstream"));
  section("Goes into", neighbourLinks(item, "downstream"));
  if (item !== item.card) section("One of", [link(item.card)]);
  const files = fileLists[item.fileList] ?? [];
  if (files.length) {
    const list = element("pre", files.join("\n"), "files");
    parts.push(foldable(`Source files (${withCommas(files.length)})`, list, files.length <= FILES_SHOWN_UNASKED));
  }
  for (const [type, fields] of item.manifests) parts.push(foldable(`Manifest of ${type}`, element("pre", fields)));
  show(item.title, parts);
}

function showResults(found) {
  const links = (some) => some.map(({ item, compared }) => link(item, "", compared));
  const [parts, rest] = [links(found.slice(0, RESULTS_AT_FIRST)), found.slice(RESULTS_AT_FIRST)];
  const more = button(`Show the other ${withCommas(rest.length)}`, () => more.replaceWith(element("div", links(rest))));
  const unlisted = cards.reduce((sum, card) => sum + card.count - card.members.length, 0);
  if (rest.length) parts.push(more);
  if (!found.length) parts.push(element("p", "Search for a name, an id or a file, or compare: depth=4 auc>0.9"));
  if (unlisted) parts.push(element("p", `${withCommas(unlisted)} members of large groups are not on this page.`));
  show(`${withCommas(found.length)} ${found.length === 1 ? "match" : "matches"}`, parts);
}
