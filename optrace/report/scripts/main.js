// Puts the page together: the filters, the three tables and the panel of details.
// The *view* is what the user has chosen. The page's address holds it after the "#", so that a link shows the same.

const REASONS_SHOWN = 3;
const LONGEST_REASON_SHOWN = 300;

const view = {}; // the text of each filter, and as `case` the key of the row that the user chose
const controls = [...document.querySelectorAll("#filters [name]")];

// ---- The tables ----

// The style "fill" takes the spare width, and "wide" hides a column in a narrow window.
const COLUMNS = {
  status: { title: "status", key: "statusOrder", drawCell: (row) => statusBadge(row.status) },
  statuses: { title: "status", key: "statusOrder", drawCell: drawStatusCounts },
  op: { title: "op", key: "op", style: "code", drawCell: drawOpName },
  family: { title: "family", key: "family" },
  shapes: { title: "shapes", key: "shapes", style: "code fill" },
  dtypes: { title: "dtypes", key: "dtypes", style: "code wide" },
  calls: { title: "calls", key: "calls", style: "number calls", format: formatNumber },
  share: { title: "share", key: "share", style: "number wide", format: formatPercent },
  cases: { title: "cases", key: "cases", style: "number wide", format: formatNumber },
  shapeCount: { title: "shapes", key: "distinctShapes", style: "number wide", format: formatNumber },
  tries: { title: "tries", key: "tries", style: "number", format: formatNumber },
  median: { title: "median", key: "median", style: "number wide", format: formatSeconds },
  total: { title: "total", key: "seconds", style: "number", format: formatSeconds },
  speedUp: { title: "speed-up", key: "speedUp", style: "number", format: formatSpeedUp },
  reason: { title: "reason", key: "remark", style: "quiet fill wide" },
};
const CASE_LAYOUT = {
  ops: ["statuses", "op", "calls", "share", "cases", "shapeCount", "dtypes"],
  shapes: ["statuses", "op", "shapes", "dtypes", "calls", "cases"],
  cases: ["status", "op", "shapes", "dtypes", "calls", "reason"],
};
const BENCH_LAYOUT = {
  ops: ["statuses", "op", "calls", "total", "share", "speedUp"],
  shapes: ["statuses", "op", "shapes", "dtypes", "calls", "total", "speedUp"],
  cases: ["status", "op", "shapes", "calls", "median", "total", "speedUp", "reason"],
};
const STRESS_LAYOUT = {
  ops: ["statuses", "op", "tries"],
  cases: ["status", "op", "family", "tries", "reason"],
};
const layout = { bench: BENCH_LAYOUT, stress: STRESS_LAYOUT }[data.command] ?? CASE_LAYOUT;

const isChosenShape = (group) => group.op === view.op && group.shapes === view.shape;
const TABLE_BEHAVIOUR = {
  ops: { isChosen: (group) => group.op === view.op, choose: (group) => toggleFilter("op", group.op) },
  shapes: { isChosen: isChosenShape, choose: toggleShape },
  cases: { isChosen: (row) => row === shownRow, choose: chooseRow, choosesOnMove: true },
};

let shownRow; // the row whose details are shown: the one that the user chose, or else the first
const tables = {};
for (const [name, columnNames] of Object.entries(layout)) {
  const columns = columnNames.map((columnName) => COLUMNS[columnName]);
  tables[name] = new Table({ section: find(`#${name}`), columns, onSort: saveView, ...TABLE_BEHAVIOUR[name] });
}

// A file that cannot be read has no op, so its name is shown.
function drawOpName(row) {
  const name = row.op || row.id;
  return element("span", { title: name }, name);
}

// Draws the worst status of a group of rows with its count, and a bar with the share of each status.
function drawStatusCounts({ statusCounts, cases }) {
  const [worstStatus, worstCount] = statusCounts[0];
  const segments = statusCounts.map(([status, count]) => {
    return element("i", { className: status, style: `width: ${(100 * count) / cases}%`, title: `${count} ${status}` });
  });
  const badge = statusBadge(worstStatus, `${formatNumber(worstCount)} ${worstStatus}`);
  return element("div", { className: "counts" }, element("div", { className: "bar" }, ...segments), badge);
}

// ---- Changing the view ----

function changeView(changes) {
  Object.assign(view, changes);
  drawView();
  saveView();
}

// Filters by this value, or stops doing so if it is the chosen one.
function toggleFilter(name, value) {
  changeView({ [name]: view[name] === value ? "" : value });
}

function toggleShape(group) {
  changeView(isChosenShape(group) ? { shape: "" } : { op: group.op, shape: group.shapes });
}

function clearFilters() {
  changeView(Object.fromEntries(FILTER_NAMES.map((name) => [name, ""])));
}

function chooseRow(row) {
  view.case = row.key;
  showRow(row);
  saveView();
}

function showRow(row) {
  shownRow = row;
  find("#detail").replaceChildren(...drawDetail(row));
}

// Redraws all that depends on the filters. A table or a chip ignores its own filter, so that the others can be chosen.
function drawView() {
  const { passing, without } = filterRows(view);
  for (const control of controls) {
    if (control.value !== view[control.name]) control.value = view[control.name];
  }
  find("[name=step]").ariaInvalid = parseSteps(view.step) === null;
  find("#clear").ariaDisabled = FILTER_NAMES.every((name) => view[name] === "");
  updateChips(without("status"), without("notes"));
  find("#totals").textContent = describeTotals(passing);
  find("#cases h2").textContent = formatCount(passing.length, ROW_NOUN);
  tables.ops.setRows(summariseOps(without("op")));
  tables.shapes?.setRows(summariseShapes(without("shape")));
  tables.cases.setRows(passing);
  const chosenRow = passing.find((row) => row.key === view.case);
  if (!chosenRow) view.case = "";
  showRow(chosenRow ?? passing[0]);
  tables.cases.reveal(shownRow?.key);
}

// ---- The page's address ----

// Browsers limit how often a page may change its address, so that waits while a key is held down.
let isKeyHeld = false;

function saveView() {
  if (isKeyHeld) return;
  const sorts = Object.entries(tables).map(([name, table]) => [`sort-${name}`, table.sort]);
  const entries = [...Object.entries(view), ...sorts].filter(([, value]) => value !== "");
  const hash = entries.length ? `#${new URLSearchParams(entries)}` : "";
  if (hash !== location.hash) history.replaceState(null, "", location.href.split("#")[0] + hash);
}

function loadView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const name of [...FILTER_NAMES, "case"]) view[name] = parameters.get(name) ?? "";
  for (const [name, table] of Object.entries(tables)) table.setSort(parameters.get(`sort-${name}`) ?? "");
  drawView();
}

function followKeys() {
  addEventListener("keydown", (event) => (isKeyHeld = event.repeat), { capture: true });
  addEventListener("keyup", () => {
    const wasHeld = isKeyHeld;
    isKeyHeld = false;
    if (wasHeld) saveView();
  });
}

// ---- The header ----

function describeTotals(rows) {
  const opCount = distinctTexts(rows.map((row) => row.op)).length;
  const ofAll = rows.length < allRows.length ? `${formatNumber(rows.length)} of ` : "";
  const totals = [formatCount(opCount, "op"), ofAll + formatCount(allRows.length, ROW_NOUN)];
  const { calls, tries, seconds, speedUp } = addUp(rows);
  totals.push(isStress ? `${formatNumber(tries)} ${tries === 1 ? "try" : "tries"}` : formatCount(calls, "call"));
  if (seconds) totals.push(formatSeconds(seconds));
  if (speedUp) totals.push(`speed-up ${formatSpeedUp(speedUp)}`);
  return totals.join(" · ");
}

// Draws a chip for each status, and one for the rows that have notes. `updateChips` writes their texts.
function drawChips() {
  const drawChip = (name, value, style) => {
    return element("button", { name, value, className: `badge ${style}`, onclick: () => toggleFilter(name, value) });
  };
  for (const [status] of countByStatus(allRows)) find("#statuses").append(drawChip("status", status, status));
  if (allRows.some((row) => row.notes)) find("#statuses").append(drawChip("notes", "yes", "noted"));
}

function updateChips(rowsOfAnyStatus, rowsWithOrWithoutNotes) {
  const counts = new Map(countByStatus(rowsOfAnyStatus));
  for (const chip of find("#statuses").children) {
    const isForNotes = chip.name === "notes";
    const count = isForNotes ? rowsWithOrWithoutNotes.filter((row) => row.notes).length : counts.get(chip.value);
    chip.textContent = `${formatNumber(count ?? 0)} ${isForNotes ? "with notes" : chip.value}`;
    chip.ariaPressed = view[chip.name] === chip.value;
    chip.classList.toggle("empty", !count);
  }
}

function drawControls() {
  const drawOptions = (texts) => distinctTexts(texts).sort(compareAsNumbers).map((text) => new Option(text, text));
  const dtypeLists = distinctTexts(allRows.map((row) => row.dtypes));
  find("[name=op]").append(...drawOptions(allRows.map((row) => row.op)));
  find("[name=dtype]").append(...drawOptions(dtypeLists.flatMap((list) => list.split(" "))));
  find("#modules").append(...drawOptions(data.modules.map((path) => path.replace(data.backwardMark, "").trim())));
  for (const control of controls) control.oninput = () => changeView({ [control.name]: control.value });
  find("#clear").onclick = clearFilters;
}

// ---- What was not read or compared ----

// Says what the page cannot show, whatever the filters are: unreadable files, gaps, and cases that were not compared.
function drawWarnings() {
  const unreadable = allRows.filter((row) => row.status === "unreadable");
  const notCompared = allRows.filter((row) => row.status === "ran" || row.status === "skipped");
  const lines = [
    ...describeReasons(`${formatCount(unreadable.length, "file")} could not be read`, unreadable),
    ...describeReasons(`${formatCount(notCompared.length, ROW_NOUN)} not compared`, notCompared),
    ...data.gaps.map((gap) => element("p", {}, gap)),
  ];
  find("#warnings").append(...lines);
  find("#warnings").hidden = lines.length === 0;
}

// Returns a paragraph with the headline and the most common reasons of the rows, or nothing if there are no rows.
function describeReasons(headline, rows) {
  if (rows.length === 0) return [];
  const groups = [...Map.groupBy(rows, (row) => row.reason).values()].sort((a, b) => b.length - a.length);
  const reasons = groups.map((group) => {
    const reason = group[0].reason.slice(0, LONGEST_REASON_SHOWN);
    return groups.length > 1 && group.length > 1 ? `${reason} (${formatNumber(group.length)})` : reason;
  });
  return [element("p", {}, element("b", {}, `${headline}: `), firstFew(reasons, REASONS_SHOWN).join("; "))];
}

function drawNotes() {
  find("#notes").hidden = data.notes.length === 0;
  find("#notes").append(element("summary", {}, `${formatCount(data.notes.length, "note")} on these results`), drawList(data.notes));
}

drawChips();
drawControls();
drawWarnings();
drawNotes();
followKeys();
addEventListener("hashchange", loadView);
loadView();
