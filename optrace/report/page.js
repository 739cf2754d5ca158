"use strict";

const TEXTS = ["id", "op", "status", "reason", "dtypes", "shapes", "call", "inputs", "outputs", "site", "module", "path"];
const STATUSES = ["crash", "fail", "error", "unfinished", "raised", "skipped", "ran", "pass", "ok"]; // worst first
const COLOURS = ["#eef1f5", "#dbe7f5", "#bcd3ee", "#94b8e3", "#6499d4", "#f7b955", "#ee8434", "#d8402f", "#8c1230"];
const SCREENFUL = 100;

const data = JSON.parse(document.getElementById("data").textContent);
const cases = data.rows.map(([calls, metrics, map, texts]) => {
  const row = { calls, metrics, map };
  TEXTS.forEach((name, i) => (row[name] = data.texts[texts[i]]));
  row.severity = STATUSES.indexOf(row.status);
  return row;
});
const chosen = { status: null, op: null, case: null };

const $ = (selector) => document.querySelector(selector);
const number = new Intl.NumberFormat("en").format;
const brief = new Intl.NumberFormat("en", { notation: "compact" }).format;
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const sumOfCalls = (rows) => rows.reduce((total, row) => total + row.calls, 0);
const distinct = (items) => [...new Set(items)].filter(Boolean);

// The only way onto the page. Strings become text nodes, so nothing in a case is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const badge = (status) => element("span", { className: `badge ${status}` }, status);
const figure = (caption, content) => element("figure", {}, element("figcaption", {}, caption), content);
const bar = (parts) => element("div", { className: "bar" }, ...parts);
const part = (status, share, title = "") => element("i", { className: status, style: `width: ${100 * share}%`, title });

function byStatus(rows) {
  const groups = Map.groupBy(rows, (row) => row.status);
  return STATUSES.filter((status) => groups.has(status)).map((status) => [status, groups.get(status).length]);
}

// A table that sorts by any column, and draws only the rows that were asked for.
class Table {
  constructor(section, columns, sortedBy, isChosen, choose) {
    Object.assign(this, { section, columns, isChosen, choose, key: sortedBy, reversed: false });
    section.querySelector(".more").onclick = () => this.draw(this.shown + 5 * SCREENFUL);
  }

  get descending() {
    return (this.columns.find(({ key }) => key === this.key).style === "number") !== this.reversed;
  }

  fill(rows) {
    const { key } = this, sign = this.descending ? -1 : 1;
    const order = key === "shapes" ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => (a > b) - (a < b);
    this.rows = rows.sort((a, b) => (a[key] === b[key] ? b.calls - a.calls : sign * order(a[key], b[key])));
    this.draw(SCREENFUL);
  }

  draw(shown = this.shown) {
    this.shown = shown;
    const head = element("thead", {}, element("tr", {}, ...this.columns.map((column) => this.heading(column))));
    const body = element("tbody", {}, ...this.rows.slice(0, shown).map((row) => this.line(row)));
    const hadFocus = this.section.querySelector("tr:focus");
    this.section.querySelector("table").replaceChildren(head, body);
    if (hadFocus) body.querySelector(".chosen")?.focus();
    const left = this.rows.length - shown;
    Object.assign(this.section.querySelector(".more"), { hidden: left <= 0, textContent: `Show more (${number(left)} left)` });
  }

  heading({ title, key, style = "" }) {
    const onclick = () => {
      Object.assign(this, { key, reversed: key === this.key && !this.reversed });
      this.fill(this.rows);
    };
    const ariaSort = key !== this.key ? null : this.descending ? "descending" : "ascending";
    return element("th", { className: style, ariaSort }, element("button", { onclick }, title));
  }

  line(row) {
    const cells = this.columns.map(({ key, style = "", cell }) => {
      const content = cell ? cell(row) : style === "number" ? number(row[key]) : row[key];
      return element("td", { className: style, title: typeof content === "string" ? content : "" }, content);
    });
    const onclick = () => this.choose(row);
    const onkeydown = (event) => {
      const { target } = event;
      const next = { Enter: target, ArrowDown: target.nextSibling, ArrowUp: target.previousSibling }[event.key];
      if (!next) return;
      event.preventDefault();
      next.click();
    };
    return element("tr", { className: this.isChosen(row) ? "chosen" : "", tabIndex: 0, onclick, onkeydown }, ...cells);
  }
}

const opTable = new Table(
  $("#ops"),
  [
    { title: "op", key: "op", style: "code" },
    { title: "calls", key: "calls", style: "number" },
    { title: "share of calls", key: "share", cell: (op) => bar(op.share ? [part("ok", op.share)] : []) },
    { title: "cases", key: "cases", style: "number" },
    { title: "shapes", key: "variety", style: "number" },
    { title: "dtypes", key: "dtypes", style: "code" },
    { title: "status", key: "severity", cell: (op) => bar(op.statuses.map(([s, n]) => part(s, n / op.cases, `${n} ${s}`))) },
  ],
  "calls",
  (row) => row.op === chosen.op,
  (row) => toggle("op", row.op),
);

const caseTable = new Table(
  $("#cases"),
  [
    { title: "status", key: "severity", cell: (row) => badge(row.status) },
    { title: "op", key: "op", style: "code" },
    { title: "shapes", key: "shapes", style: "code" },
    { title: "dtypes", key: "dtypes", style: "code" },
    { title: "calls", key: "calls", style: "number" },
    { title: "reason", key: "reason", style: "quiet" },
  ],
  "severity",
  (row) => row === chosen.case,
  showCase,
);

function opsOf(rows) {
  const total = sumOfCalls(rows);
  return [...Map.groupBy(rows, (row) => row.op)].map(([op, own]) => {
    const calls = sumOfCalls(own), statuses = byStatus(own);
    const dtypes = distinct(distinct(own.map((row) => row.dtypes)).flatMap((text) => text.split(" "))).sort().join(" ");
    const variety = new Set(own.map((row) => row.shapes)).size, severity = STATUSES.indexOf(statuses[0][0]);
    return { op, calls, share: total && calls / total, cases: own.length, variety, dtypes, statuses, severity };
  });
}

function heatMap({ grid, cause, shape: [rows, columns] }) {
  const canvas = element("canvas", { width: grid[0].length, height: grid.length, role: "img", ariaLabel: "Error heat map" });
  const context = canvas.getContext("2d");
  grid.forEach((line, y) => [...line].forEach((bin, x) => {
    context.fillStyle = COLOURS[cause === "unwritten" && bin > 0 ? 7 : bin];
    context.fillRect(x, y, 1, 1);
  }));
  const span = (at, length, cells, size) => {
    const cell = Math.min(cells - 1, Math.floor((at / length) * cells));
    return distinct([cell * size / cells, (cell + 1) * size / cells - 1].map((edge) => `${Math.ceil(edge)}`)).join("–");
  };
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const row = span(offsetY, canvas.clientHeight, canvas.height, rows);
    canvas.title = `row ${row}, column ${span(offsetX, canvas.clientWidth, canvas.width, columns)}`;
  };
  const axis = (className, size) => element("div", { className }, ...distinct(["0", number(size - 1)]).map((n) => element("span", {}, n)));
  const title = `${cause === "unwritten" ? "Unwritten elements" : "Where the error lies"}: ${count(rows, "row")} × ${count(columns, "column")}`;
  return figure(title, element("div", { className: "map" }, axis("rows", rows), canvas, axis("columns", columns)));
}

function histogram({ edges, counts, cause }) {
  const label = (i) => (i === 0 ? "equal" : i === edges.length - 1 ? `> ${edges[i - 1]}` : `≤ ${edges[i]}`);
  const bins = cause === "unwritten"
    ? [["written", counts[0], COLOURS[1]], ["unwritten", counts.slice(1).reduce((a, b) => a + b), COLOURS[7]]]
    : counts.map((n, i) => [label(i), n, COLOURS[i]]);
  const tallest = Math.log1p(Math.max(...bins.map(([, n]) => n)));
  const bars = bins.map(([name, n, colour]) => {
    const style = `height: ${(56 * Math.log1p(n)) / tallest}px; background: ${colour}`;
    return element("div", { title: count(n, "element") }, n ? brief(n) : "", element("i", { style }), name);
  });
  const title = cause === "unwritten" ? "Elements" : "Elements by error ÷ default allowance: above 1 is wrong";
  return figure(title, element("div", { className: "histogram" }, ...bars));
}

function pictures({ map, status }) {
  if (map?.grid.length) return [heatMap(map), histogram(map)];
  const note = `This page leaves out ${count(data.undrawn, "heat map")}. Replay this case alone to see its own.`;
  return status === "fail" && data.undrawn ? [element("p", { className: "quiet" }, note)] : [];
}

function showCase(row) {
  chosen.case = row;
  caseTable.draw();
  if (!row) return $("#detail").replaceChildren(element("p", { className: "quiet" }, "No case matches."));
  const metrics = Object.entries(row.metrics ?? {}).map((entry) => entry.join(" ")).join("\n");
  const { call, inputs, outputs, site, module } = row, path = row.path.replaceAll("\0", () => row.id);
  const facts = Object.entries({ call, inputs, outputs, metrics, module, site, path }).filter(([, text]) => text);
  $("#detail").replaceChildren(
    element("h3", {}, badge(row.status), " ", row.id),
    element("p", {}, row.reason),
    ...pictures(row),
    element("dl", {}, ...facts.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)])),
  );
}

function matching(text) {
  const words = text.toLowerCase().replace(/,\s*/g, ",").split(/\s+/).filter(Boolean);
  const searched = (row) => (row.searched ??= TEXTS.map((name) => row[name]).join("\n").toLowerCase().replaceAll(", ", ","));
  return cases.filter((row) => words.every((word) => searched(row).includes(word)));
}

function toggle(name, value) {
  chosen[name] = chosen[name] === value ? null : value;
  update();
}

function update() {
  const found = matching($("#filter").value).filter((row) => chosen.status === null || row.status === chosen.status);
  const rows = found.filter((row) => chosen.op === null || row.op === chosen.op);
  for (const button of $("#statuses").children) button.ariaPressed = button.value === chosen.status;
  opTable.fill(opsOf(found));
  caseTable.fill(rows);
  const title = `${count(rows.length, "case")}${chosen.op === null ? "" : ` of ${chosen.op}`}`;
  $("#cases h2").textContent = title;
  showCase(rows.includes(chosen.case) ? chosen.case : rows[0]);
}

const totals = { op: new Set(cases.map((row) => row.op)).size, case: cases.length, call: sumOfCalls(cases) };
$("#totals").textContent = Object.entries(totals).map(([noun, n]) => count(n, noun)).join(" · ");
for (const [status, n] of byStatus(cases)) {
  const properties = { className: `badge ${status}`, value: status, onclick: () => toggle("status", status) };
  $("#statuses").append(element("button", properties, `${number(n)} ${status}`));
}
$("#filter").oninput = () => {
  chosen.op = null;
  update();
};
update();
