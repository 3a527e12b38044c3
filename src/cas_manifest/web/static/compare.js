// Draws the comparison's charts. The address holds all their settings, and the server their points.
"use strict";

const POLL_MILLISECONDS = 2000;
const DASHES = ["solid", "dash", "dot"];
// A value that has no place on the axis is marked at the chart's edge.
const MARKS = {
  nan: ["x", "✖", 0.97, "NaN"],
  inf: ["triangle-up", "▲", 0.97, "infinity"],
  "-inf": ["triangle-down", "▼", 0.03, "minus infinity"],
  low: ["triangle-down-open", "▽", 0.03, "zero or less"],
};
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

const byId = (id) => document.getElementById(id);
const [legend, form, charts] = ["legend", "options", "charts"].map(byId);
const settings = () => new URLSearchParams(location.search);
const plotlyLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
let latest = null; // The newest request. An answer to any other comes too late.
let shown = null;
let timer;

function element(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

// Plotly reads tags, entities and %{templates} in text. Numeric entities come out as they are.
const literal = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function styleOf(run) {
  const item = legend.children[run];
  const { color } = getComputedStyle(item.querySelector(".swatch"));
  return { name: literal(item.dataset.label), color, dash: DASHES[Math.floor(run / 10) % 3] };
}

function layoutOf(xaxis, yaxis, rest) {
  const theme = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = (own) => ({
    gridcolor: theme("--line"),
    zeroline: false,
    automargin: true,
    fixedrange: true,
    exponentformat: "e",
    minexponent: 5,
    minorloglabels: "complete",
    nticks: own.type === "log" ? 6 : 0, // With more, the labels between powers of ten overlap.
    ...own,
  });
  return {
    margin: { l: 48, r: 12, t: 10, b: 28 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: theme("--quiet"), family: theme("--sans"), size: 11 },
    hoverlabel: {
      bgcolor: theme("--paper"),
      bordercolor: theme("--strong-line"),
      font: { color: theme("--ink"), size: 12 },
      namelength: -1,
    },
    showlegend: false,
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...rest,
  };
}

async function plot(at, title, caption, traces, layout) {
  if (!charts.children[at]) {
    charts.append(element("figure", "card"));
    charts.lastChild.append(element("h3"), element("div", "plot"), element("p"));
  }
  const [heading, area, note] = charts.children[at].children;
  heading.textContent = title;
  note.textContent = caption;
  area.role = "img";
  area.ariaLabel = `A chart of ${title}`;
  await null; // Every chart is in the grid by now, so this one has its final width.
  const isNew = !area.data;
  await Plotly.react(area, traces, { ...layout, width: area.clientWidth, height: area.clientHeight }, CONFIG);
  if (isNew) {
    area.on("plotly_relayout", zoomTo);
    area.on("plotly_doubleclick", unzoom);
  }
}

function curveTraces({ run, raw, smooth }, isLog, marked) {
  const { name, color, dash } = styleOf(run);
  const kindOf = (value) => (typeof value === "string" ? value : isLog && value <= 0 ? "low" : null);
  const traces = (smooth ? [raw, smooth] : [raw]).flatMap((line) => {
    const y = line.values.map((value) => (kindOf(value) ? null : value));
    const isFaint = smooth && line === raw;
    const style = isFaint ? { opacity: 0.18, hoverinfo: "skip" } : { hovertemplate: "%{y:.5~g}" };
    // A line shows no point that has a gap on both sides.
    const lone = [...y.keys()].filter((at) => y[at] !== null && y[at - 1] == null && y[at + 1] == null);
    const dots = { x: lone.map((at) => line.steps[at]), y: lone.map((at) => y[at]) };
    return [
      { ...style, name, x: line.steps, y, mode: "lines", line: { color, dash, width: isFaint ? 1 : 1.5 } },
      { ...dots, opacity: style.opacity, mode: "markers", marker: { color }, hoverinfo: "skip" },
    ];
  });
  for (const [kind, [symbol, glyph, height, words]] of Object.entries(MARKS)) {
    const x = raw.steps.filter((_, at) => kindOf(raw.values[at]) === kind);
    if (x.length) marked.add(`${glyph}\u00a0${words}`);
    const marker = { color, symbol, size: 9 };
    const y = x.map(() => height);
    traces.push({ name, x, y, yaxis: "y2", mode: "markers", marker, hovertemplate: words });
  }
  return traces.filter((trace) => trace.x.length);
}

function drawCurves({ charts: wanted, matching, total, problems }) {
  const isLog = Boolean(settings().get("log"));
  const range = ["from", "to"].map((end) => (settings().get(end) ? Number(settings().get(end)) : null));
  const [isOpenAtStart, isOpenAtEnd] = range.map((end) => end === null);
  const autorange = isOpenAtStart ? isOpenAtEnd || "min" : isOpenAtEnd && "max";
  byId("unzoom").disabled = autorange === true;
  byId("no-curves").hidden = total > 0 || problems.length > 0;
  byId("no-match").hidden = !total || matching > 0;
  byId("more").hidden = matching <= wanted.length;
  byId("more").textContent = `Show more (${wanted.length} of ${matching} are shown)`;
  for (const figure of [...charts.children].slice(wanted.length)) {
    Plotly.purge(figure.querySelector(".plot"));
    figure.remove();
  }
  return wanted.map(({ name, points, lines }, at) => {
    const marked = new Set();
    const traces = lines.flatMap((line) => curveTraces(line, isLog, marked));
    const first = range[0] ?? Math.min(...lines.map(({ raw }) => raw.steps[0]));
    const last = range[1] ?? Math.max(...lines.map(({ raw }) => raw.steps.at(-1)));
    const ticks = { tickformat: ",d", dtick: last - first < 12 ? 1 : undefined }; // Steps are whole.
    const spike = { spikethickness: 1, spikedash: "solid" };
    const xaxis = { type: "linear", range: [...range], autorange, fixedrange: false, hoverformat: ",d" };
    const isTouch = matchMedia("(pointer: coarse)").matches; // There, a drag must scroll the page.
    const layout = layoutOf({ ...xaxis, ...spike, ...ticks }, { type: isLog ? "log" : "linear" }, {
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      hovermode: lines.length > 12 ? "closest" : "x unified",
      dragmode: !isTouch && "zoom",
    });
    const count = `${points.toLocaleString("en")} point${points === 1 ? "" : "s"}, by step`;
    const hint = at || isTouch ? [] : ["drag to zoom"];
    return plot(at, name, [count, ...hint, ...marked].join(" · "), traces, layout);
  });
}

function drawScatter({ x, y, categories, points }) {
  form.elements.logx.disabled = categories.length > 0;
  const [logX, logY] = [!categories.length && settings().get("logx"), settings().get("logy")];
  const traces = points.flatMap((point, run) => {
    if (!point || (logX && point[0] <= 0) || (logY && point[1] <= 0)) return [];
    const { name, color } = styleOf(run);
    const words = `${literal(x)}: ${literal(categories[point[0]] ?? String(point[0]))}`;
    const text = [`${name}<br>${words}<br>${literal(y)}: ${point[1]}`];
    const marker = { color, size: 11, opacity: 0.85 };
    return { x: [point[0]], y: [point[1]], text, hoverinfo: "text", mode: "markers", marker };
  });
  const ticks = { tickvals: [...categories.keys()], ticktext: categories.map(literal) };
  const xaxis = categories.length ? { ...ticks, range: [-0.5, categories.length - 0.5] } : {};
  const scale = (isLog) => ({ type: isLog ? "log" : "linear" });
  const absent = points.length - traces.length;
  const caption = absent ? `${absent} of ${points.length} runs have no value that fits these axes.` : "";
  const layout = layoutOf({ ...xaxis, ...scale(logX) }, scale(logY), { dragmode: false });
  return [plot(0, `${y} against ${x}`, caption, traces, layout)];
}

async function draw() {
  if (!shown || !charts) return;
  await Promise.all(shown.charts ? drawCurves(shown) : shown.scatter ? drawScatter(shown.scatter) : []);
}

function report(problems) {
  if (byId("problems").textContent === problems.join("")) return;
  byId("problems").replaceChildren(...problems.map((text) => element("p", "notice bad", text)));
}

async function refresh(isPoll = false) {
  clearTimeout(timer);
  const query = settings();
  query.set("view", legend.dataset.view);
  if (!isPoll) charts?.setAttribute("aria-busy", "true");
  const request = (latest = fetch(`/compare/data?${query}`).then((response) => response.json()));
  const answer = await request.catch(() => ({ error: "casm ui does not answer. Has it been stopped?" }));
  await plotlyLoaded;
  if (request !== latest) return;
  // The server sends the page of a run that has ended on to its new id.
  if (!answer.error && answer.states !== legend.dataset.states) return location.reload();
  report(answer.error ? [answer.error] : (answer.problems ?? []));
  if (!answer.error && !(isPoll && JSON.stringify(answer) === JSON.stringify(shown))) {
    shown = answer;
    await draw();
  }
  if (request !== latest) return;
  charts?.setAttribute("aria-busy", "false");
  if ("live" in legend.dataset) timer = setTimeout(poll, POLL_MILLISECONDS);
}

function poll() {
  // A new drawing would break off a drag.
  if (document.hidden || document.querySelector(".dragcover")) timer = setTimeout(poll, POLL_MILLISECONDS);
  else refresh(true);
}

function showSettings() {
  for (const field of form?.querySelectorAll("[name]") ?? []) {
    const value = settings().get(field.name) ?? "";
    if (field.name === "smooth" && ![...field.options].some((option) => option.value === value)) {
      field.add(new Option(value));
    }
    if (field.type === "checkbox") field.checked = Boolean(value);
    else field.value = value;
    if (field.selectedIndex === -1) field.selectedIndex = 0;
  }
  // The tabs, and the links that remove a run, keep the settings.
  for (const link of document.querySelectorAll(".tabs a, .remove")) {
    const [query, own] = [settings(), link.matches(".remove") ? "run" : "view"];
    query.delete(own);
    for (const value of new URL(link.href).searchParams.getAll(own)) query.append(own, value);
    link.search = query;
  }
  refresh();
}

function change(changes) {
  const query = settings();
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") query.delete(name);
    else query.set(name, value);
  }
  if (`${query}` === `${settings()}`) return;
  history.pushState(null, "", `?${query}`);
  showSettings();
}

function zoomTo({ "xaxis.range[0]": from, "xaxis.range[1]": to }) {
  if (from === undefined && to === undefined) return;
  const lower = from === undefined ? {} : { from: Math.floor(from) };
  change(to === undefined ? lower : { ...lower, to: Math.ceil(to) });
}

function unzoom() {
  change({ from: "", to: "" });
}

form?.addEventListener("change", ({ target }) => {
  change({ [target.name]: target.type === "checkbox" && !target.checked ? "" : target.value });
});
form?.addEventListener("submit", (event) => event.preventDefault());
byId("unzoom")?.addEventListener("click", unzoom);
byId("more")?.addEventListener("click", () => change({ charts: charts.children.length * 2 }));
addEventListener("popstate", showSettings);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
showSettings();
