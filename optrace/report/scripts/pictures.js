// Draws the pictures of a failure: a heat map of where the errors lie, and a histogram of their sizes.
// heat_maps.py makes the data for both.

// A colour for each bin of the error histogram, from equal elements to the largest errors.
const BIN_COLOURS = ["#eef1f5", "#dbe7f5", "#bcd3ee", "#94b8e3", "#6499d4", "#f7b955", "#ee8434", "#d8402f", "#8c1230"];
const WRITTEN_COLOUR = BIN_COLOURS[1];
const UNWRITTEN_COLOUR = BIN_COLOURS[7];
const TALLEST_BAR_PIXELS = 56;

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
      { label: "unwritten", count: counts.slice(1).reduce((total, count) => total + count), colour: UNWRITTEN_COLOUR },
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
