// Draws the report: a table of ops, a table of cases, and the details of the selected case.
// The data comes from table.py, as JSON in the element #data.
"use strict";

const STATUSES = ["crash", "fail", "error", "unfinished", "raised", "skipped", "ran", "pass", "ok"]; // worst first
// A colour for each bin of the error histogram, from equal elements to the largest errors.
const BIN_COLOURS = ["#eef1f5", "#dbe7f5", "#bcd3ee", "#94b8e3", "#6499d4", "#f7b955", "#ee8434", "#d8402f", "#8c1230"];
const WRITTEN_COLOUR = BIN_COLOURS[1];
const UNWRITTEN_COLOUR = BIN_COLOURS[7];
const FIRST_ROWS = 100; // how many rows a table draws at first
const MORE_ROWS = 500; // how many "Show more" adds
const TALLEST_BAR_PIXELS = 56;

const data = JSON.parse(document.getElementById("data").textContent);
const cases = data.rows.map(unpackCase);
const selected = { status: null, op: null, case: null };

// Returns a case as an object, with a property for each of its texts, such as `op` and `shapes`.
function unpackCase([calls, metrics, heatMap, textIndices]) {
  const row = { calls, metrics, heatMap };
  data.textNames.forEach((name, i) => {
    row[name] = data.texts[textIndices[i]];
  });
  row.statusOrder = STATUSES.indexOf(row.status);
  return row;
}

// ---- Small helpers ----

const find = (selector) => document.querySelector(selector);
const formatNumber = new Intl.NumberFormat("en").format;
const formatCompact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const sumOfCalls = (rows) => sum(rows.map((row) => row.calls));
const distinctTexts = (texts) => [...new Set(texts)].filter((text) => text !== "");
const compareAsNumbers = new Intl.Collator("en", { numeric: true }).compare; // so that "[4]" comes before "[10]"

function compareValues(a, b) {
  if (a < b) return -1;
  return a > b ? 1 : 0;
}

// Returns a [status, count] pair for each status that the rows have, the worst first.
function countByStatus(rows) {
  const groups = Map.groupBy(rows, (row) => row.status);
  return STATUSES.filter((status) => groups.has(status)).map((status) => [status, groups.get(status).length]);
}

// Makes an element. Children that are strings become text nodes, so nothing in a case is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const statusBadge = (status) => element("span", { className: `badge ${status}` }, status);
const quietNote = (text) => element("p", { className: "quiet" }, text);
const figure = (caption, content) => element("figure", {}, element("figcaption", {}, caption), content);
const bar = (segments) => element("div", { className: "bar" }, ...segments);

// Makes one part of a bar. It has the status's colour, and `share` of the bar's width.
function barSegment(status, share, title = "") {
  return element("i", { className: status, style: `width: ${100 * share}%`, title });
}

// ---- The tables ----

// A table that sorts by any column, and draws its rows a part at a time.
// A column has a `title`, the `key` of the rows' property that it sorts by, and optionally a CSS class as `style`.
// Its cells show that property, unless it has a function `drawCell`.
class Table {
  constructor({ section, columns, sortKey, isSelected, select }) {
    this.section = section;
    this.columns = columns;
    this.sortKey = sortKey;
    this.isSelected = isSelected;
    this.select = select;
    this.isReversed = false; // The user has clicked the sorted column's heading again.
    this.rows = [];
    this.rowLimit = FIRST_ROWS;
    this.moreButton = section.querySelector(".more");
    this.moreButton.onclick = () => {
      this.rowLimit += MORE_ROWS;
      this.draw();
    };
  }

  // Columns of numbers start with the largest, and others with the smallest.
  get isDescending() {
    const isNumeric = this.columns.find((column) => column.key === this.sortKey).style === "number";
    return this.isReversed ? !isNumeric : isNumeric;
  }

  // Sorts the rows in place, and draws the first of them. Among equal rows, the most called comes first.
  setRows(rows) {
    const key = this.sortKey;
    const direction = this.isDescending ? -1 : 1;
    const compare = key === "shapes" ? compareAsNumbers : compareValues;
    this.rows = rows.sort((a, b) => (a[key] === b[key] ? b.calls - a.calls : direction * compare(a[key], b[key])));
    this.rowLimit = FIRST_ROWS;
    this.draw();
  }

  sortBy(key) {
    this.isReversed = key === this.sortKey && !this.isReversed;
    this.sortKey = key;
    this.setRows(this.rows);
  }

  draw() {
    const headings = this.columns.map((column) => this.drawHeading(column));
    const head = element("thead", {}, element("tr", {}, ...headings));
    const body = element("tbody", {}, ...this.rows.slice(0, this.rowLimit).map((row) => this.drawRow(row)));
    const hadFocus = this.section.querySelector("tr:focus") !== null;
    this.section.querySelector("table").replaceChildren(head, body);
    if (hadFocus) body.querySelector(".chosen")?.focus();
    const rowsLeft = this.rows.length - this.rowLimit;
    this.moreButton.hidden = rowsLeft <= 0;
    this.moreButton.textContent = `Show more (${formatNumber(rowsLeft)} left)`;
  }

  drawHeading({ title, key, style = "" }) {
    const button = element("button", { onclick: () => this.sortBy(key) }, title);
    const heading = element("th", { className: style }, button);
    if (key === this.sortKey) heading.ariaSort = this.isDescending ? "descending" : "ascending";
    return heading;
  }

  drawRow(row) {
    const properties = {
      className: this.isSelected(row) ? "chosen" : "",
      tabIndex: 0,
      onclick: () => this.select(row),
      onkeydown: clickRowByKeyboard,
    };
    return element("tr", properties, ...this.columns.map((column) => drawTableCell(column, row)));
  }
}

function drawTableCell({ key, style = "", drawCell }, row) {
  if (drawCell) return element("td", { className: style }, drawCell(row));
  const text = style === "number" ? formatNumber(row[key]) : row[key];
  return element("td", { className: style, title: text }, text); // The title shows a text that the cell cuts off.
}

// Enter clicks the row that has the focus, and an arrow key clicks its neighbour.
function clickRowByKeyboard(event) {
  const row = event.target;
  const rowByKey = { Enter: row, ArrowDown: row.nextSibling, ArrowUp: row.previousSibling };
  const rowToClick = rowByKey[event.key];
  if (!rowToClick) return;
  event.preventDefault();
  rowToClick.click();
}

const opTable = new Table({
  section: find("#ops"),
  columns: [
    { title: "op", key: "op", style: "code" },
    { title: "calls", key: "calls", style: "number" },
    { title: "share of calls", key: "shareOfCalls", drawCell: drawShareBar },
    { title: "cases", key: "cases", style: "number" },
    { title: "shapes", key: "distinctShapes", style: "number" },
    { title: "dtypes", key: "dtypes", style: "code" },
    { title: "status", key: "statusOrder", drawCell: drawStatusBar },
  ],
  sortKey: "calls",
  isSelected: (row) => row.op === selected.op,
  select: (row) => toggleFilter("op", row.op),
});

const caseTable = new Table({
  section: find("#cases"),
  columns: [
    { title: "status", key: "statusOrder", drawCell: (row) => statusBadge(row.status) },
    { title: "op", key: "op", style: "code" },
    { title: "shapes", key: "shapes", style: "code" },
    { title: "dtypes", key: "dtypes", style: "code" },
    { title: "calls", key: "calls", style: "number" },
    { title: "reason", key: "reason", style: "quiet" },
  ],
  sortKey: "statusOrder",
  isSelected: (row) => row === selected.case,
  select: selectCase,
});

function drawShareBar(opRow) {
  return bar(opRow.shareOfCalls ? [barSegment("ok", opRow.shareOfCalls)] : []);
}

function drawStatusBar(opRow) {
  return bar(opRow.statusCounts.map(([status, count]) => barSegment(status, count / opRow.cases, `${count} ${status}`)));
}

// Returns the rows of the op table for these cases.
function summariseOps(caseRows) {
  const allCalls = sumOfCalls(caseRows);
  return [...Map.groupBy(caseRows, (row) => row.op)].map(([op, casesOfOp]) => {
    const calls = sumOfCalls(casesOfOp);
    const statusCounts = countByStatus(casesOfOp);
    const [worstStatus] = statusCounts[0];
    const dtypeLists = distinctTexts(casesOfOp.map((row) => row.dtypes));
    return {
      op,
      calls,
      shareOfCalls: allCalls === 0 ? 0 : calls / allCalls,
      cases: casesOfOp.length,
      distinctShapes: new Set(casesOfOp.map((row) => row.shapes)).size,
      dtypes: distinctTexts(dtypeLists.flatMap((list) => list.split(" "))).sort().join(" "),
      statusCounts,
      statusOrder: STATUSES.indexOf(worstStatus),
    };
  });
}

// ---- The pictures of a failure ----

// Draws where in a tensor the errors lie. `grid` has a string for each row of cells, and a digit for each cell's bin.
function drawHeatMap({ grid, cause, shape: [rows, columns] }) {
  const canvas = element("canvas", { width: grid[0].length, height: grid.length, role: "img", ariaLabel: "Error heat map" });
  const context = canvas.getContext("2d");
  for (const [y, bins] of grid.entries()) {
    for (const [x, bin] of [...bins].entries()) {
      context.fillStyle = cause === "unwritten" && bin !== "0" ? UNWRITTEN_COLOUR : BIN_COLOURS[bin];
      context.fillRect(x, y, 1, 1);
    }
  }
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const rowRange = indexRangeAt(offsetY / canvas.clientHeight, canvas.height, rows);
    const columnRange = indexRangeAt(offsetX / canvas.clientWidth, canvas.width, columns);
    canvas.title = `row ${rowRange}, column ${columnRange}`;
  };
  const subject = cause === "unwritten" ? "Unwritten elements" : "Where the error lies";
  const caption = `${subject}: ${formatCount(rows, "row")} × ${formatCount(columns, "column")}`;
  return figure(caption, element("div", { className: "map" }, drawAxis("rows", rows), canvas, drawAxis("columns", columns)));
}

// Returns the indices that one cell covers, such as "8–15". The cell lies `fraction` of the way along an axis
// on which `cellCount` cells cover `elementCount` elements.
function indexRangeAt(fraction, cellCount, elementCount) {
  const cell = Math.min(cellCount - 1, Math.floor(fraction * cellCount));
  const first = Math.ceil((cell * elementCount) / cellCount);
  const last = Math.ceil(((cell + 1) * elementCount) / cellCount) - 1;
  return first === last ? `${first}` : `${first}–${last}`;
}

// Draws the first and the last index of an axis.
function drawAxis(className, size) {
  const labels = distinctTexts(["0", formatNumber(size - 1)]);
  return element("div", { className }, ...labels.map((label) => element("span", {}, label)));
}

// Draws how many elements have an error of each size, on a log scale.
function drawHistogram(heatMap) {
  const bins = histogramBins(heatMap);
  const largestCount = Math.max(...bins.map((bin) => bin.count));
  const bars = bins.map(({ label, count, colour }) => {
    const height = (TALLEST_BAR_PIXELS * Math.log1p(count)) / Math.log1p(largestCount);
    const block = element("i", { style: `height: ${height}px; background: ${colour}` });
    return element("div", { title: formatCount(count, "element") }, count ? formatCompact(count) : "", block, label);
  });
  const caption = heatMap.cause === "unwritten" ? "Elements" : "Elements by error ÷ default allowance: above 1 is wrong";
  return figure(caption, element("div", { className: "histogram" }, ...bars));
}

function histogramBins({ edges, counts, cause }) {
  if (cause === "unwritten") {
    return [
      { label: "written", count: counts[0], colour: WRITTEN_COLOUR },
      { label: "unwritten", count: sum(counts.slice(1)), colour: UNWRITTEN_COLOUR },
    ];
  }
  return counts.map((count, bin) => ({ label: binLabel(edges, bin), count, colour: BIN_COLOURS[bin] }));
}

function binLabel(edges, bin) {
  if (bin === 0) return "equal";
  return bin === edges.length - 1 ? `> ${edges[bin - 1]}` : `≤ ${edges[bin]}`;
}

// Returns the elements that picture a case's failure, or a note if the page may have left its pictures out.
function drawPictures({ heatMap, status }) {
  if (heatMap?.grid.length) return [drawHeatMap(heatMap), drawHistogram(heatMap)];
  if (status !== "fail" || data.omittedHeatMaps === 0) return [];
  const omitted = formatCount(data.omittedHeatMaps, "heat map");
  return [quietNote(`This page leaves out ${omitted}. Replay this case alone to see its own.`)];
}

// ---- The selected case, and the filters ----

// Shows a case's details. `row` is undefined if no case passes the filters.
function selectCase(row) {
  selected.case = row;
  caseTable.draw();
  if (!row) {
    find("#detail").replaceChildren(quietNote("No case matches."));
    return;
  }
  const heading = element("h3", {}, statusBadge(row.status), " ", row.id);
  find("#detail").replaceChildren(heading, element("p", {}, row.reason), ...drawPictures(row), drawFacts(row));
}

function drawFacts(row) {
  const facts = {
    call: row.call,
    inputs: row.inputs,
    outputs: row.outputs,
    metrics: Object.entries(row.metrics ?? {}).map(([name, value]) => `${name} ${value}`).join("\n"),
    module: row.module,
    site: row.site,
    path: row.path.replaceAll("\0", () => row.id), // A function keeps a "$" in the id from being read as a pattern.
  };
  const list = element("dl", {});
  for (const [name, text] of Object.entries(facts)) {
    if (text) list.append(element("dt", {}, name), element("dd", {}, text));
  }
  return list;
}

// Returns the cases that have every word of the query. Spaces after commas are ignored, so "[6, 12]" is one word.
function searchCases(query) {
  const words = query.toLowerCase().replace(/,\s*/g, ",").split(/\s+/).filter((word) => word !== "");
  return cases.filter((row) => words.every((word) => searchableText(row).includes(word)));
}

// Returns all of a case's texts as one. It is built at the first search, so that the page opens sooner.
function searchableText(row) {
  row.searchableText ??= data.textNames.map((name) => row[name]).join("\n").toLowerCase().replaceAll(", ", ",");
  return row.searchableText;
}

// Filters by this op or status, or stops doing so if it is the selected one.
function toggleFilter(name, value) {
  selected[name] = selected[name] === value ? null : value;
  applyFilters();
}

// Redraws both tables. The selected op filters only the cases, so that the other ops can still be clicked.
function applyFilters() {
  const hasSelectedStatus = (row) => selected.status === null || row.status === selected.status;
  const hasSelectedOp = (row) => selected.op === null || row.op === selected.op;
  const casesOfAllOps = searchCases(find("#filter").value).filter(hasSelectedStatus);
  const shownCases = casesOfAllOps.filter(hasSelectedOp);
  for (const button of find("#statuses").children) button.ariaPressed = button.value === selected.status;
  opTable.setRows(summariseOps(casesOfAllOps));
  caseTable.setRows(shownCases);
  const ofOp = selected.op === null ? "" : ` of ${selected.op}`;
  find("#cases h2").textContent = formatCount(shownCases.length, "case") + ofOp;
  selectCase(shownCases.includes(selected.case) ? selected.case : shownCases[0]);
}

function drawHeader() {
  const opCount = new Set(cases.map((row) => row.op)).size;
  const totals = [formatCount(opCount, "op"), formatCount(cases.length, "case"), formatCount(sumOfCalls(cases), "call")];
  find("#totals").textContent = totals.join(" · ");
  for (const [status, count] of countByStatus(cases)) {
    const properties = { className: `badge ${status}`, value: status, onclick: () => toggleFilter("status", status) };
    find("#statuses").append(element("button", properties, `${formatNumber(count)} ${status}`));
  }
  find("#filter").oninput = () => {
    selected.op = null;
    applyFilters();
  };
}

drawHeader();
applyFilters();
