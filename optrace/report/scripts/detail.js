// Draws the panel with the details of the chosen row.

const MODULES_SHOWN = 12;
const STEP_RANGES_SHOWN = 12;

// Returns the elements of the panel. `row` is undefined if no row passes the filters.
function drawDetail(row) {
  if (!row) return [quietNote(`No ${ROW_NOUN} matches.`)];
  const parts = [element("h3", {}, statusBadge(row.status), " ", row.family ? `${row.op}: ${row.family}` : row.id)];
  if (row.reason) parts.push(element("p", {}, row.reason));
  if (row.notes) parts.push(figure("Notes", drawList(row.notes.split("\n"))));
  if (row.stack) parts.push(figure("Stack", element("pre", { id: "stack" }, row.stack)));
  if (row.output) parts.push(figure("Last output", element("pre", { id: "output" }, row.output)));
  parts.push(...drawPictures(row));
  if (row.command) parts.push(drawCommand(textWithId(row, "command")));
  return [...parts, drawFacts(row)];
}

function drawList(texts) {
  return element("ul", {}, ...texts.map((text) => element("li", {}, text)));
}

// Draws a shell command, and a button that copies it.
function drawCommand(command) {
  const code = element("code", {}, command);
  const button = element("button", { className: "plain" }, "Copy command");
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    // `navigator.clipboard` is missing on a page that came over plain HTTP, as from a CI server.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  return element("div", { id: "command" }, code, button);
}

function drawFacts(row) {
  const facts = {
    time: describeTiming(row),
    tries: row.family ? formatNumber(row.tries) : "",
    call: row.call,
    inputs: row.inputs,
    outputs: row.outputs,
    metrics: Object.entries(row.metrics ?? {}).map(([name, value]) => `${name} ${value}`).join("\n"),
    modules: firstFew(distinctTexts(row.places.map((place) => place.module)), MODULES_SHOWN).join("\n"),
    steps: firstFew(mergeStepRanges(row.places).map(formatStepRange), STEP_RANGES_SHOWN).join(", "),
    site: row.site,
    path: textWithId(row, "path"),
  };
  const list = element("dl", {});
  for (const [name, text] of Object.entries(facts)) {
    if (text) list.append(element("dt", {}, name), element("dd", {}, text));
  }
  return list;
}

function formatStepRange({ firstStep, lastStep }) {
  return firstStep === lastStep ? `${firstStep}` : `${firstStep}-${lastStep}`;
}

function describeTiming({ timing, speedUp }) {
  if (!timing) return "";
  const lines = [
    `median ${formatSeconds(timing.median)}, of ${formatCount(timing.samples, "sample")}`,
    `spread ${formatSeconds(timing.spread) || "0"}`,
    `${timing.gigabytesPerSecond.toFixed(2)} GB/s`,
  ];
  if (timing.referenceMedian) lines.push(`reference ${formatSeconds(timing.referenceMedian)}`);
  if (speedUp) lines.push(`speed-up ${formatSpeedUp(speedUp)}`);
  return lines.join("\n");
}
