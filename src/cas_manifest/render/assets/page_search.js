// The page's data, and which of it a query finds. An item is a card or a member of a group.

const { cards, arrows, fileLists, address } = JSON.parse(byId("data").textContent);

/** The number that `text` spells, or NaN. Python writes infinity as "inf". */
const numberIn = (text) => (text.trim() ? Number(text.replace(/^(-?)inf$/, "$1Infinity")) : NaN);
const normalised = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

const items = cards.flatMap((card, index) => {
  card.node = byId(`card${index}`);
  return [card, ...card.members].map((item) => Object.assign(item, { card }));
});
for (const item of items) {
  item.values = item.values.map(([kind, name, text, rounded, own]) => (
    { kind, name, text, rounded, own, key: normalised(name), number: numberIn(text) }
  ));
  const drawn = [...(item.node?.querySelectorAll("text") ?? [])].map((line) => line.textContent);
  item.lines = [item.title, ...drawn, ...item.badges.map(([, words]) => words)].map(normalised);
  const values = item.values.filter(({ own }) => own).map(({ name, text, rounded }) => `${name} ${text} ${rounded}`);
  item.text = normalised([...item.lines, item.id, item.valueId, ...item.alerts, ...item.causes, ...values].join(" "));
}
const itemsById = new Map(items.map((item) => [item.id, item]));
const valueNames = new Set(items.flatMap((item) => item.values.map(({ key }) => key)));
const states = new Set(items.flatMap((item) => item.badges.map(([, words]) => normalised(words))));
const fileTexts = fileLists.map((names) => normalised(names.join(" ")));

function equals(value, wanted) {
  if ([value.text, value.rounded].map(normalised).includes(wanted)) return true;
  // Two long integers, such as seeds, can differ and still round to one JavaScript number.
  const areIntegers = [value.text, wanted].every((text) => /^-?\d{16,}$/.test(text));
  return !areIntegers && value.number === numberIn(wanted);
}

const OPERATORS = {
  "=": equals,
  "==": equals,
  "!=": (value, wanted) => !equals(value, wanted),
  "<": (value, wanted) => value.number < numberIn(wanted),
  "<=": (value, wanted) => value.number <= numberIn(wanted),
  ">": (value, wanted) => value.number > numberIn(wanted),
  ">=": (value, wanted) => value.number >= numberIn(wanted),
};

/** A test of one value, or null unless `term` compares a name that is on the page. */
function comparison(term) {
  const [, name, operator, wanted] = term.match(/^(.+?) ?([<>!=]=|[<>=]) ?(.*)$/) ?? [];
  // The name `lr` also stands for `optimizer.lr`.
  const isNamed = (key) => key === name || key.endsWith(`.${name}`);
  if (!name || ![...valueNames].some(isNamed)) return null;
  return (value) => isNamed(value.key) && (!wanted || OPERATORS[operator](value, wanted));
}

/** Spaces part the terms of a query, except inside quotes and around an operator. */
function termsIn(query) {
  const terms = query.replace(/ ?([<>!=]=|[<>=]) ?/g, "$1").match(/(?:"[^"]*"?|[^ "])+/g) ?? [];
  return terms.map((term) => term.replaceAll('"', ""));
}

/** Each item that the query finds, with the values that it was found by. */
function itemsMatching(query) {
  const whole = normalised(query);
  const terms = states.has(whole) ? [whole] : termsIn(whole);
  const tests = terms.map(comparison).filter(Boolean);
  const words = terms.filter((term) => !comparison(term));
  // A name or a value may have spaces in it, so the query is also tried as one comparison.
  const wholeTest = comparison(whole);

  return items.flatMap((item) => {
    const shows = (text) => item.text.includes(text) || fileTexts[item.fileList]?.includes(text);
    const values = item.count ? [] : item.values; // A group has only ranges, so its members are compared.
    const compared = tests.map((test) => values.find(test));
    // A value that a step borrows from its output, or the reverse, only narrows a search.
    const isOwn = words.length > 0 || compared.some((value) => value?.own);
    if (isOwn && compared.every(Boolean) && words.every(shows)) return [{ item, compared }];
    const value = wholeTest && values.find((value) => value.own && wholeTest(value));
    if (value) return [{ item, compared: [value] }];
    return item.lines.includes(whole) || (!tests.length && shows(whole)) ? [{ item, compared: [] }] : [];
  });
}
