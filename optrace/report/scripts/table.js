// A table that sorts by any column, draws its rows a part at a time, and works by keyboard.
//
// A column has a `title`, and the `key` of the rows' property that it shows and sorts by. It may have CSS classes as
// `style`, a function `format` that turns the property into text, or a function `drawCell` that draws it from the row.
// A row has a `key` that no other row of its table has, and a `weight` that orders rows which are otherwise equal.

const FIRST_ROWS = 100; // how many rows a table draws at first
const MORE_ROWS = 500; // how many "Show more" adds
const ROWS_PER_PAGE_KEY = 10;
const FIRST_SORT = "statusOrder"; // Failures come first.

class Table {
  // `choose(row)` is called for a click or Enter, and with `choosesOnMove` for the arrow keys too.
  // `onSort()` is called when the user has changed the order.
  constructor({ section, columns, isChosen, choose, choosesOnMove = false, onSort }) {
    Object.assign(this, { columns, isChosen, choose, choosesOnMove, onSort });
    this.rows = [];
    this.currentKey = null; // the row at which Tab stops
    this.setSort("");
    // The headings are drawn only once, so that one of them keeps the focus while the rows are sorted.
    this.headings = columns.map((column) => this.drawHeading(column));
    this.body = element("tbody", { onkeydown: (event) => this.handleKey(event) });
    this.scroller = section.querySelector(".scroll");
    section.querySelector("table").append(element("thead", {}, element("tr", {}, ...this.headings)), this.body);
    this.moreButton = section.querySelector(".more");
    this.moreButton.onclick = () => this.moveTo(this.body.rows.length);
  }

  // Returns the order as the page's address has it: "" for the first order, or a key, with "-" before it if reversed.
  get sort() {
    if (this.isReversed) return `-${this.sortKey}`;
    return this.sortKey === FIRST_SORT ? "" : this.sortKey;
  }

  setSort(sort) {
    const key = sort.replace(/^-/, "");
    this.sortKey = this.columns.some((column) => column.key === key) ? key : FIRST_SORT;
    this.isReversed = sort.startsWith("-");
  }

  // Columns of numbers start with the largest, and others with the smallest.
  get isDescending() {
    const { style = "" } = this.columns.find((column) => column.key === this.sortKey);
    return style.includes("number") !== this.isReversed;
  }

  // Sorts the rows in place, and draws the first of them. If a row had the focus, it keeps it.
  setRows(rows) {
    const key = this.sortKey;
    const direction = this.isDescending ? -1 : 1;
    const compare = key === "shapes" ? compareAsNumbers : compareValues;
    this.rows = rows.sort((a, b) => (a[key] === b[key] ? b.weight - a.weight : direction * compare(a[key], b[key])));
    for (const [i, heading] of this.headings.entries()) {
      const order = this.isDescending ? "descending" : "ascending";
      heading.ariaSort = this.columns[i].key === key ? order : null;
    }
    const hadFocus = this.body.contains(document.activeElement);
    this.body.replaceChildren();
    this.drawRowsUpTo(FIRST_ROWS);
    if (hadFocus) this.reveal(this.currentKey)?.focus();
    else this.scroller.scrollTop = 0;
    this.markRows();
  }

  sortBy(key) {
    this.isReversed = key === this.sortKey && !this.isReversed;
    this.sortKey = key;
    this.setRows(this.rows);
    this.onSort();
  }

  // Draws and scrolls as far as the row with this key, and returns its element. The page itself does not scroll.
  reveal(key) {
    const index = this.rows.findIndex((row) => row.key === key);
    if (index < 0) return null;
    this.drawRowsUpTo(index + 1);
    const line = this.body.rows[index];
    const { scrollTop, clientHeight } = this.scroller;
    const isInView = line.offsetTop > scrollTop && line.offsetTop + line.offsetHeight <= scrollTop + clientHeight;
    if (!isInView) this.scroller.scrollTop = line.offsetTop - clientHeight / 2;
    this.currentKey = key;
    this.markRows();
    return line;
  }

  // Marks the chosen row, and lets Tab stop at one row only, so that it does not have to pass them all.
  markRows() {
    const drawnRows = this.rows.slice(0, this.body.rows.length);
    const currentIndex = Math.max(0, drawnRows.findIndex((row) => row.key === this.currentKey));
    for (const [index, line] of [...this.body.rows].entries()) {
      line.classList.toggle("chosen", this.isChosen(drawnRows[index]));
      line.ariaCurrent = this.isChosen(drawnRows[index]) ? "true" : null;
      line.tabIndex = index === currentIndex ? 0 : -1;
    }
  }

  handleKey(event) {
    const index = event.target.sectionRowIndex;
    const indexByKey = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      PageDown: index + ROWS_PER_PAGE_KEY,
      PageUp: index - ROWS_PER_PAGE_KEY,
      Home: 0,
      End: this.body.rows.length - 1,
    };
    if (event.key === "Enter" || event.key === " ") event.target.click();
    else if (event.key in indexByKey) this.moveTo(indexByKey[event.key]);
    else return;
    event.preventDefault();
  }

  // Gives the focus to the row at this index, or to the nearest one. More rows are drawn if that is needed.
  moveTo(wantedIndex) {
    const index = Math.min(Math.max(wantedIndex, 0), this.rows.length - 1);
    if (index >= this.body.rows.length) this.drawRowsUpTo(this.body.rows.length + MORE_ROWS);
    this.currentKey = this.rows[index].key;
    if (this.choosesOnMove) this.choose(this.rows[index]);
    this.markRows();
    this.body.rows[index].focus({ preventScroll: true });
    this.body.rows[index].scrollIntoView({ block: "nearest" });
  }

  drawRowsUpTo(count) {
    for (const row of this.rows.slice(this.body.rows.length, count)) this.body.append(this.drawRow(row));
    const rowsLeft = this.rows.length - this.body.rows.length;
    this.moreButton.hidden = rowsLeft === 0;
    this.moreButton.textContent = `Show more (${formatNumber(rowsLeft)} left)`;
  }

  drawHeading({ title, key, style = "" }) {
    return element("th", { className: style }, element("button", { onclick: () => this.sortBy(key) }, title));
  }

  drawRow(row) {
    const onclick = () => {
      this.currentKey = row.key;
      this.choose(row);
      this.markRows();
    };
    return element("tr", { tabIndex: -1, onclick }, ...this.columns.map((column) => drawTableCell(column, row)));
  }
}

function compareValues(a, b) {
  if (a < b) return -1;
  return a > b ? 1 : 0;
}

function drawTableCell({ key, style = "", format = String, drawCell }, row) {
  if (drawCell) return element("td", { className: style }, drawCell(row));
  const text = format(row[key]);
  return element("td", { className: style, title: text }, text); // The title shows a text that the cell cuts off.
}
