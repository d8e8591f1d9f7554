// The list of rows. Only those in view have elements, so its cost does not grow with the tree.

const SPARE_ROWS = 6;

class RowList {
  #lines = new Map(); // by place in `outline.listed`
  height = 0; // of each row, in pixels

  constructor(outline, axis) {
    this.outline = outline;
    this.axis = axis;
    this.box = byId("rows");
    this.sheet = byId("sheet");
    this.current = outline.listed[0]; // the row that the keyboard acts on
    this.chosen = null; // the user's last choice, for which an ancestor stands in while it is hidden
  }

  /** Start afresh, after the outline has changed. */
  rebuild() {
    const { listed, rows } = this.outline;
    this.current = this.chosen ?? this.current;
    while (this.current && !this.current.listed) this.current = this.current.parent;
    this.current ??= listed[0];
    this.#lines.clear();
    this.sheet.replaceChildren();
    this.sheet.style.height = `${listed.length * this.height}px`;
    const some = listed.length < rows.length ? `${number(listed.length)} of ` : "";
    byId("shown").textContent = some + counted(rows.length, "row");
    this.fill();
  }

  /** Change the outline, and keep the chosen row where it is on the screen, or bring it there. */
  rearrange(change) {
    const offset = clamp(this.offsetOf(this.current), 0, this.box.clientHeight - this.height);
    change();
    this.rebuild();
    if (this.chosen) this.scrollTo(this.box.scrollTop + this.offsetOf(this.current) - offset);
  }

  /** Add the lines that have come into view, and drop those that have left it. */
  fill() {
    const { listed } = this.outline;
    const { scrollTop, clientHeight } = this.box;
    const first = Math.max(0, Math.floor(scrollTop / this.height) - SPARE_ROWS);
    const end = Math.min(listed.length, (scrollTop + clientHeight) / this.height + SPARE_ROWS);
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
    const height = Number(getComputedStyle(this.box).getPropertyValue("--row"));
    if (height !== this.height) this.rearrange(() => (this.height = height));
    for (const line of this.#lines.values()) this.#paint(line);
  }

  /** Make the row at a place the current one, scroll to it, and give its line. */
  moveTo(wanted) {
    const place = clamp(wanted, 0, this.outline.listed.length - 1);
    const top = place * this.height;
    const { scrollTop, clientHeight } = this.box;
    this.current = this.chosen = this.outline.listed[place];
    this.box.scrollTop = clamp(scrollTop, top + this.height - clientHeight, top);
    this.fill();
    return this.#lines.get(place);
  }

  /** How far below the top of the box a listed row is, in pixels. */
  offsetOf(row) {
    return this.outline.listed.indexOf(row) * this.height - this.box.scrollTop;
  }

  scrollTo(top) {
    this.box.scrollTop = top;
    this.fill();
  }

  #line(row, place) {
    const expanded = this.outline.isExpanded(row);
    const hidden = expanded ? NOTHING_HIDDEN : this.outline.hiddenBelow(row);
    const tags = [
      row.kind === "monitor" && "monitor",
      row.run > 1 && `run ${row.run}`,
      hidden.rows && `+${number(hidden.rows)}`,
    ];
    const alerts = [
      hidden.failures && `${number(hidden.failures)} failed`,
      hidden.refusals && `${number(hidden.refusals)} refused`,
    ];
    const cost = this.outline.costWords(row.allRuns ?? row.subtree);
    const share = row.allRuns && this.outline.costWords(row.subtree);
    const label = element(
      "div",
      "label",
      element("span", "fold"),
      element("span", "name", row.name || row.id),
      ...tags.filter(Boolean).map((tag) => element("small", "tag", tag)),
      ...alerts.filter(Boolean).map((alert) => element("small", "tag alert", alert)),
      element("small", "model", row.agent ?? row.task ?? row.model ?? ""),
      element("small", "cost", element("span", "share", share ? `${share}, all runs ` : ""), cost),
    );
    const line = element("div", "line row", label, element("canvas"));
    Object.assign(line, { row, id: `row-${place}`, role: "treeitem", ariaLevel: row.level });
    if (row.children.length) line.ariaExpanded = expanded;
    line.classList.toggle("critical", row.critical);
    line.classList.toggle("context", row.leadsToMatch && !row.matches);
    line.style.top = `${place * this.height}px`;
    line.style.height = `${this.height}px`;
    line.style.setProperty("--level", row.level - 1);
    this.#paint(line);
    return line;
  }

  #paint({ row, lastChild: canvas }) {
    const { axis } = this;
    const pen = penFor(canvas, 0.5, axis.width, this.height);
    pen.fillStyle = colour("chain");
    for (const [start, end] of row.chain) {
      pen.fillRect(axis.x(start), -this.height / 2, axis.x(end) - axis.x(start), this.height);
    }
    axis.paintGrid(pen);
    for (const [start, end, state] of row.spans) {
      const [left, right] = [axis.x(start), axis.x(end)];
      if (right > left) paintBar(pen, state, left, right);
    }
    if (axis.x(row.start) === axis.x(row.end)) {
      // It is narrower than a pixel, and still has to be seen.
      const times = [...secondsBy(row, (activity) => activity)];
      const [state] = times.reduce((longest, time) => (time[1] >= longest[1] ? time : longest));
      paintBar(pen, state, axis.x(row.end) - 1, axis.x(row.end) + 1);
    }
    paintEnd(pen, row.outcome, axis.x(row.end) + 9);
    for (const [time] of row.incidents) paintIncident(pen, axis.x(time));
    this.#paintRefusals(pen, row.refusals);
  }

  /** Those that would overlap share one mark, with their number beside it. */
  #paintRefusals(pen, refusals) {
    const marks = [];
    for (const { time } of refusals) {
      const x = this.axis.x(time);
      if (marks.length && Math.abs(x - marks.at(-1).x) < 6) marks.at(-1).count++;
      else marks.push({ x, count: 1 });
    }
    for (const { x } of marks) paintRefusal(pen, x);
    pen.font = "bold 10px sans-serif";
    Object.assign(pen, { strokeStyle: colour("paper"), fillStyle: colour("bad"), lineWidth: 3 });
    for (const [index, { x, count }] of marks.entries()) {
      const room = (marks[index + 1]?.x ?? Infinity) - x - 12;
      if (count === 1 || pen.measureText(count).width > room) continue;
      pen.strokeText(count, x + 7, -3);
      pen.fillText(count, x + 7, -3);
    }
  }
}

/** A row's time, summed by whatever `key` makes of each activity and its reason. */
function secondsBy(row, key) {
  const seconds = new Map();
  for (const [start, end, activity, reason] of row.spans) {
    const name = key(activity, reason);
    seconds.set(name, (seconds.get(name) ?? 0) + end - start);
  }
  return seconds;
}
