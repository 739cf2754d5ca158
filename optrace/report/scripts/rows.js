// Reads the page's data, which rows.py wrote as JSON into the element #data, and adds rows up by op or by shape.
// A row is one case, or one file that cannot be read. On the page of `stress`, it is one family of tries on one op.

const data = JSON.parse(find("#data").textContent);
const isBench = data.command === "bench";
const isStress = data.command === "stress";
const ROW_NOUN = isStress ? "result" : "case";

// The page lists statuses in this order. Skipped cases come last, since a new implementation skips most ops.
const STATUSES = ["crash", "fail", "error", "unreadable", "unfinished", "raised", "ran", "pass", "ok", "skipped"];

const allRows = data.rows.map(unpackRow);
giveUniqueKeys(allRows);

// Returns a row as an object, with a property for each of its texts, such as `op` and `shapes`.
// Each of its `places` says that one module made the call equally often in each step of a range.
function unpackRow([textIndices, allCalls, packedPlaces, metrics, heatMap, timing, tries]) {
  const places = packedPlaces.map(([moduleIndex, firstStep, lastStep, callsPerStep]) => {
    return { module: data.modules[moduleIndex], firstStep, lastStep, callsPerStep };
  });
  const row = { allCalls, places, metrics, heatMap, timing, tries };
  data.textNames.forEach((name, i) => {
    row[name] = data.texts[textIndices[i]];
  });
  row.remark = row.reason || row.notes;
  row.statusOrder = orderOfStatus(row.status);
  row.median = timing?.median ?? 0;
  row.speedUp = timing?.speedUp ?? 0;
  setCalls(row, allCalls);
  return row;
}

// On the page of `bench`, a case that only ran is sorted among those that passed, so that the slowest comes first.
function orderOfStatus(status) {
  return STATUSES.indexOf(isBench && status === "ran" ? "pass" : status);
}

// Sets how many of a row's calls pass the filters, and the times that follow from that.
function setCalls(row, calls) {
  row.calls = calls;
  row.seconds = calls * row.median;
  // Only a case that has a speed-up of its own counts towards that of its op.
  row.referenceSeconds = row.speedUp ? calls * row.timing.referenceMedian : 0;
  row.kernelSeconds = row.speedUp ? row.referenceSeconds / row.speedUp : 0;
  row.weight = isBench ? row.seconds : calls; // Of rows that are equal in the sorted column, the heaviest is first.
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

// Returns a summary of each group of rows that have the same key. A file that cannot be read is in no group.
function summariseBy(rows, keyOf) {
  const totalWeight = sumOf(rows, "weight");
  const readableRows = rows.filter((row) => row.op !== "");
  return [...Map.groupBy(readableRows, keyOf)].map(([key, group]) => summarise(key, group, totalWeight));
}

// Returns the reference's time over the kernel's for all calls of these rows, or 0 if none has a speed-up.
function speedUpOf(rows) {
  const kernelSeconds = sumOf(rows, "kernelSeconds");
  return kernelSeconds ? sumOf(rows, "referenceSeconds") / kernelSeconds : 0;
}

function summarise(key, rows, totalWeight) {
  const statusCounts = countByStatus(rows);
  const [worstStatus] = statusCounts[0];
  const dtypeLists = distinctTexts(rows.map((row) => row.dtypes));
  const weight = sumOf(rows, "weight");
  return {
    key,
    op: rows[0].op,
    shapes: rows[0].shapes,
    dtypes: distinctTexts(dtypeLists.flatMap((list) => list.split(" "))).sort().join(" "),
    cases: rows.length,
    distinctShapes: new Set(rows.map((row) => row.shapes)).size,
    calls: sumOf(rows, "calls"),
    tries: sumOf(rows, "tries"),
    seconds: sumOf(rows, "seconds"),
    speedUp: speedUpOf(rows),
    weight,
    share: totalWeight ? weight / totalWeight : 0,
    statusCounts,
    statusOrder: orderOfStatus(worstStatus),
  };
}
