// Reads the page's data, which rows.py wrote as JSON into the element #data, and adds rows up by op or by shape.
// A row is one case, or one file that cannot be read. On the page of `stress`, it is one family of tries on one op.

const data = JSON.parse(find("#data").textContent);
const isBench = data.command === "bench";
const isStress = data.command === "stress";
const ROW_NOUN = isStress ? "result" : "case";

// The page lists statuses in this order. Skipped cases come last, since a new implementation skips most ops.
const STATUSES = ["crash", "fail", "error", "unreadable", "unfinished", "raised", "ran", "pass", "ok", "skipped"];

// One row of the page. It also has a property for each of its texts, such as `op` and `shapes`, defined below.
// A page may have 100,000 rows, so what can be worked out later is a getter, and is not stored.
class Row {
  constructor([textIndices, allCalls, packedPlaces, metrics, heatMap, timing, tries]) {
    this.textIndices = textIndices;
    this.allCalls = allCalls;
    this.calls = allCalls; // those of its calls that pass the filters
    this.packedPlaces = packedPlaces;
    this.metrics = metrics;
    this.heatMap = heatMap;
    this.timing = timing;
    this.tries = tries;
    this.statusOrder = orderOfStatus(this.status);
    this.key = ""; // the name of the row in the page's address
    this.searchedText = null;
  }

  // Each place says that one module made the call equally often in each step of a range.
  get places() {
    return this.packedPlaces.map(([moduleIndex, firstStep, lastStep, callsPerStep]) => {
      return { module: data.modules[moduleIndex], firstStep, lastStep, callsPerStep };
    });
  }

  get remark() {
    return this.reason || this.notes;
  }

  get median() {
    return this.timing?.median ?? 0;
  }

  get speedUp() {
    return this.timing?.speedUp ?? 0;
  }

  get seconds() {
    return this.calls * this.median;
  }

  // Of rows that are equal in the sorted column, the one with the largest weight comes first.
  get weight() {
    return isBench ? this.seconds : this.calls;
  }
}

for (const [position, name] of data.textNames.entries()) {
  Object.defineProperty(Row.prototype, name, {
    get() {
      return data.texts[this.textIndices[position]];
    },
  });
}

const allRows = data.rows.map((packedRow) => new Row(packedRow));
giveUniqueKeys(allRows);

// On the page of `bench`, a case that only ran is sorted among those that passed, so that the slowest comes first.
function orderOfStatus(status) {
  return STATUSES.indexOf(isBench && status === "ran" ? "pass" : status);
}

// Gives each row the `key` by which the page's address names it. Cases of two suites may have the same id.
function giveUniqueKeys(rows) {
  const timesSeen = new Map();
  for (const row of rows) {
    const name = isStress ? `${row.op}.${row.family}` : row.id;
    const number = (timesSeen.get(name) ?? 0) + 1;
    timesSeen.set(name, number);
    row.key = number === 1 ? name : `${name}~${number}`;
  }
}

// Returns a row's `path` or `command`. The data has a null character in place of the id, so that rows share texts.
function textWithId(row, name) {
  return row[name].replaceAll("\0", () => row.id); // A function keeps a "$" in the id from being read as a pattern.
}

// Returns a [status, count] pair for each status that the rows have, in the order of STATUSES.
function countByStatus(rows) {
  const groups = Map.groupBy(rows, (row) => row.status);
  return STATUSES.filter((status) => groups.has(status)).map((status) => [status, groups.get(status).length]);
}

// Returns the sums over some rows. The speed-up is that of the rows which have one of their own, or 0 if none has.
function addUp(rows) {
  const sums = { calls: 0, tries: 0, seconds: 0, weight: 0, speedUp: 0 };
  let referenceSeconds = 0;
  let kernelSeconds = 0;
  for (const row of rows) {
    sums.calls += row.calls;
    sums.tries += row.tries;
    sums.seconds += row.seconds;
    sums.weight += row.weight;
    if (row.speedUp) {
      referenceSeconds += row.calls * row.timing.referenceMedian;
      kernelSeconds += (row.calls * row.timing.referenceMedian) / row.speedUp;
    }
  }
  if (kernelSeconds) sums.speedUp = referenceSeconds / kernelSeconds;
  return sums;
}

// Returns a summary of each op's rows. A file that cannot be read has no op, and is left out.
function summariseOps(rows) {
  const groups = [...groupByOp(rows)].map(([op, rowsOfOp]) => summarise(op, rowsOfOp));
  const totalWeight = groups.reduce((total, group) => total + group.weight, 0);
  for (const group of groups) group.share = totalWeight ? group.weight / totalWeight : 0;
  return groups;
}

// Returns a summary of each set of rows that have the same op and the same shapes.
function summariseShapes(rows) {
  return [...groupByOp(rows)].flatMap(([op, rowsOfOp]) => {
    const rowsByShapes = Map.groupBy(rowsOfOp, (row) => row.shapes);
    return [...rowsByShapes].map(([shapes, rowsOfShapes]) => summarise(`${op} ${shapes}`, rowsOfShapes));
  });
}

function groupByOp(rows) {
  const groups = Map.groupBy(rows, (row) => row.op);
  groups.delete("");
  return groups;
}

function summarise(key, rows) {
  const statusCounts = countByStatus(rows);
  const [worstStatus] = statusCounts[0];
  const dtypeLists = distinctTexts(rows.map((row) => row.dtypes));
  return {
    key,
    op: rows[0].op,
    shapes: rows[0].shapes,
    dtypes: distinctTexts(dtypeLists.flatMap((list) => list.split(" "))).sort().join(" "),
    cases: rows.length,
    distinctShapes: new Set(rows.map((row) => row.shapes)).size,
    statusCounts,
    statusOrder: orderOfStatus(worstStatus),
    ...addUp(rows),
  };
}
