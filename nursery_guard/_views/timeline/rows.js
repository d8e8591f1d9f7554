// The list of rows. Only those in view have elements, so its cost does not grow with the tree.

const ROW_HEIGHT = 22;
const SPARE_ROWS = 6;

class RowList {
  #lines = new Map(); // by place in `outline.listed`

  constructor(outline, axis) {
    this.outline = outline;
    this.axis = axis;
    this.box = byId("rows");
    this.sheet = byId("sheet");
    this.current = outline.listed[0]; // the row that the keyboard acts on
  }

  /** Start afresh, after the outline has changed. */
  rebuild() {
    const { listed, rows } = this.outline;
    while (this.current && !this.current.listed) this.current = this.current.parent;
    this.current ??= listed[0];
    this.#lines.clear();
    this.sheet.replaceChildren();
    this.sheet.style.height = `${listed.length * ROW_HEIGHT}px`;
    const some = listed.length < rows.length ? `${number(listed.length)} of ` : "";
    byId("shown").textContent = some + counted(rows.length, "row");
    this.fill();
  }

  /** Add the lines that have come into view, and drop those that have left it. */
  fill() {
    const { listed } = this.outline;
    const { scrollTop, clientHeight } = this.box;
    const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const end = Math.min(listed.length, (scrollTop + clientHeight) / ROW_HEIGHT + SPARE_ROWS);
    for (const [place, line] of this.#lines) {
      if (place >= first && place < end) continue;
      line.remove();
      this.#lines.delete(place);
    }
    let previous;
    for (let place = first; place < end; place++) {
      if (!this.#lines.has(place)) {
        const line = this.#line(listed[place], place);
        this.#lines.set(place, line);
        if (previous) previous.after(line);
        else this.sheet.prepend(line);
      }
      previous = this.#lines.get(place);
      previous.classList.toggle("current", listed[place] === this.current);
    }
    this.box.setAttribute("aria-activedescendant", this.sheet.querySelector(".current")?.id ?? "");
  }

  repaint() {
    for (const line of this.#lines.values()) this.#paint(line);
  }

  /** Make the row at a place the current one, scroll to it, and give its line. */
  moveTo(wanted) {
    const place = clamp(wanted, 0, this.outline.listed.length - 1);
    const top = place * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.box;
    this.current = this.outline.listed[place];
    this.box.scrollTop = clamp(scrollTop, top + ROW_HEIGHT - clientHeight, top);
    this.fill();
    return this.#lines.get(place);
  }

  #line(row, place) {
    const tags = [
      row.kind === "monitor" && "monitor",
      row.run > 1 && `run ${row.run}`,
      row.folded && `+${number(row.below)}`,
    ];
    const label = element(
      "div",
      "label",
      element("span", "fold"),
      element("span", "name", row.name || row.id),
      ...tags.filter(Boolean).map((tag) => element("small", "tag", tag)),
      element("small", "model", row.model ?? ""),
    );
    const line = element("div", "line row", label, element("canvas"));
    Object.assign(line, { row, id: `row-${place}`, role: "treeitem", ariaLevel: row.level });
    if (row.below) line.ariaExpanded = !row.folded;
    line.classList.toggle("critical", row.critical);
    line.classList.toggle("context", !row.matches);
    line.style.top = `${place * ROW_HEIGHT}px`;
    line.style.height = `${ROW_HEIGHT}px`;
    line.style.setProperty("--level", row.level - 1);
    this.#paint(line);
    return line;
  }

  #paint({ row, lastChild: canvas }) {
    const { axis } = this;
    const pen = penFor(canvas, 0.5, axis.width, ROW_HEIGHT);
    axis.paintGrid(pen);
    for (const [start, end, state] of row.spans) {
      const [left, right] = [axis.x(start), axis.x(end)];
      if (right > left) paintBar(pen, state, left, right);
    }
    if (axis.x(row.start) === axis.x(row.end)) {
      // It is narrower than a pixel, and still has to be seen.
      const [state] = [...secondsByState(row)].reduce((a, b) => (b[1] >= a[1] ? b : a));
      paintBar(pen, state, axis.x(row.end) - 1, axis.x(row.end) + 1);
    }
    paintEnd(pen, row.outcome, axis.x(row.end) + 9);
    let painted = -Infinity;
    for (const [time] of row.refusals) {
      if (Math.abs(axis.x(time) - painted) < 6) continue;
      painted = axis.x(time);
      paintRefusal(pen, painted);
    }
  }
}

function secondsByState(row) {
  const seconds = new Map();
  for (const [start, end, state] of row.spans) {
    seconds.set(state, (seconds.get(state) ?? 0) + end - start);
  }
  return seconds;
}
