// Finds the rows that pass the filters. A *view* has the text of each filter, which is empty if that filter is off.
// A *place* of a row says that one module made the call `callsPerStep` times in each step of a range.

const FILTER_NAMES = ["search", "op", "module", "step", "shape", "dtype", "status", "notes"];
const SEARCHED_TEXTS = ["id", "op", "family", "status", "reason", "notes", "call", "site", "stack", "output"];

const knownOps = new Set(allRows.map((row) => row.op.toLowerCase()));
const knownDtypes = new Set(data.dtypes);

// Returns the rows that pass all filters, and sets how many of their calls do.
// `without(name)` gives those that would pass if that one filter were off, so that the user can still change it.
function filterRows(view) {
  const search = parseSearch(view.search);
  const countCalls = callCounter([view.module, ...search.modules], view.step);
  const tests = {
    op: (row) => row.op === view.op,
    shape: shapeTest(view.shape),
    dtype: dtypeTest(view.dtype),
    status: (row) => row.status === view.status,
    notes: (row) => row.notes !== "",
    search: (row) => search.tests.every((test) => test(row)),
  };
  const activeNames = Object.keys(tests).filter((name) => view[name] !== "");
  const passing = [];
  const failingOnly = Object.fromEntries(Object.keys(tests).map((name) => [name, []]));
  for (const row of allRows) {
    row.calls = countCalls ? countCalls(row) : row.allCalls;
    if (countCalls && row.calls === 0) continue;
    const failedNames = activeNames.filter((name) => !tests[name](row));
    if (failedNames.length === 0) passing.push(row);
    else if (failedNames.length === 1) failingOnly[failedNames[0]].push(row);
  }
  return { passing, without: (name) => passing.concat(failingOnly[name]) };
}

// ---- Shapes and dtypes ----

function dtypeTest(dtype) {
  const hasDtype = remembering((dtypes) => dtypes.split(" ").includes(dtype));
  return (row) => hasDtype(row.dtypes);
}

// Returns a test for a row. One shape may be that of any of its tensors. Several must be those of all, in order.
function shapeTest(text) {
  const wanted = parseShapes(text);
  const hasShapes = remembering((shapesText) => {
    const shapes = parseShapes(shapesText);
    return wanted.length === 1 ? shapes.includes(wanted[0]) : shapes.join(" ") === wanted.join(" ");
  });
  return (row) => row.shapes !== "" && hasShapes(row.shapes);
}

// Returns the shapes in "[6, 12] [12]", "(6, 12)" or "6x12", each in the form "6,12".
function parseShapes(text) {
  const shapes = text.match(/[[(][^[\]()]*[\])]/g) ?? [text];
  return shapes.map((shape) => (shape.match(/[^\s,x×[\]()]+/g) ?? []).join(","));
}

// ---- Modules and steps ----

// Returns a function that counts the calls of a row in the chosen modules and steps, or null if all are chosen.
function callCounter(moduleChoices, stepChoice) {
  const moduleTests = moduleChoices.filter((choice) => choice.trim() !== "").map(moduleTest);
  if (moduleTests.length === 0 && stepChoice.trim() === "") return null;
  const stepRanges = parseSteps(stepChoice) ?? [];
  return (row) => {
    let calls = 0;
    for (const place of row.places) {
      if (moduleTests.every((test) => test(place.module))) calls += place.callsPerStep * countSteps(place, stepRanges);
    }
    return calls;
  };
}

// Returns a test for a module's path. The choice is written as for `--modules`: "layers.3;-layers.3.attn".
function moduleTest(choice) {
  const entries = choice.split(/[;,]/).map((entry) => entry.trim()).filter((entry) => entry !== "");
  const added = entries.filter((entry) => !entry.startsWith("-")).map(modulePattern);
  const subtracted = entries.filter((entry) => entry.startsWith("-")).map(modulePattern);
  return remembering((module) => {
    const path = `.${module.replace(data.backwardMark, "").trim()}.`;
    const matches = (pattern) => module !== "" && pattern.test(path);
    return !subtracted.some(matches) && (added.length === 0 || added.some(matches));
  });
}

// Returns a pattern that finds the entry's dotted parts, whole, in a path that has a dot at each end.
function modulePattern(entry) {
  const name = entry.replace(data.backwardMark, "").replace(/\[([\d*?]+)\]/g, ".$1").replace(/^[-+.\s]+|[.\s]+$/g, "");
  const escaped = name.replace(/[.+^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`\\.${escaped.replaceAll("*", "[^.]*").replaceAll("?", "[^.]")}\\.`, "i");
}

// Returns the ranges in a text such as "150-152,900" or "900-", merged so that none overlap. Null means a bad text.
function parseSteps(text) {
  const entries = text.replace(/\s*[-–]\s*/g, "-").split(/[,;\s]+/).filter((entry) => entry !== "");
  if (entries.length === 0) return [{ firstStep: 0, lastStep: Infinity }];
  const ranges = [];
  for (const entry of entries) {
    const match = /^(?<first>\d+)(-(?<last>\d*))?$/.exec(entry);
    if (!match) return null;
    const { first, last = first } = match.groups;
    ranges.push({ firstStep: Number(first), lastStep: last === "" ? Infinity : Number(last) });
  }
  return mergeStepRanges(ranges);
}

// Returns the fewest ranges that cover the same steps, in order.
function mergeStepRanges(ranges) {
  const merged = [];
  for (const { firstStep, lastStep } of ranges.toSorted((a, b) => a.firstStep - b.firstStep)) {
    const previous = merged.at(-1);
    if (previous && firstStep <= previous.lastStep + 1) previous.lastStep = Math.max(previous.lastStep, lastStep);
    else merged.push({ firstStep, lastStep });
  }
  return merged;
}

// Returns how many of a place's steps lie in the ranges.
function countSteps(place, ranges) {
  let steps = 0;
  for (const range of ranges) {
    steps += Math.max(0, Math.min(place.lastStep, range.lastStep) - Math.max(place.firstStep, range.firstStep) + 1);
  }
  return steps;
}

// ---- The search box ----

// Returns a test of a row for each word, and the words that are paths of modules.
// A word that is an op, a dtype, a shape or a module's path means exactly that, as in the filter for it.
function parseSearch(query) {
  const words = query.toLowerCase().match(/\[[^\]]*\]|\S+/g) ?? []; // "[6, 12]" is one word.
  const modules = words.filter(isModulePath);
  const tests = words.filter((word) => !modules.includes(word)).map(wordTest);
  return { modules, tests };
}

function isModulePath(word) {
  return /^\w.*\./.test(word) && !knownOps.has(word) && data.modules.some(moduleTest(word));
}

function wordTest(word) {
  if (knownOps.has(word)) return (row) => row.op.toLowerCase() === word;
  if (knownDtypes.has(word)) return dtypeTest(word);
  if (/^(\[[\d,\s]*\]|\d+(x\d+)+)$/.test(word)) return shapeTest(word);
  const isInModule = /^\w+$/.test(word) ? moduleTest(word) : () => false;
  return (row) =>
    searchedText(row).includes(word) || isPathOf(word, row) || row.places.some((place) => isInModule(place.module));
}

// Returns the texts of a row that are searched, as one. It is built at the first search, so that the page opens sooner.
function searchedText(row) {
  row.searchedText ??= [...SEARCHED_TEXTS.map((name) => row[name]), textWithId(row, "path")].join("\n").toLowerCase();
  return row.searchedText;
}

// Returns whether a pasted path ends as the row's file or folder does. It may start in any folder, or be in quotes.
function isPathOf(word, row) {
  if (!word.includes("/") || row.path === "") return false;
  const pasted = word.replace(/['"/:]+$/, "");
  const parts = textWithId(row, "path").toLowerCase().split("/");
  const endings = [parts.slice(-2), parts.slice(-3, -1)].filter((ending) => ending.length > 0);
  return endings.some((ending) => pasted.endsWith(`/${ending.join("/")}`));
}
