// Counts over time, each against its limit. Both are lists of [time, value from then on].

const HEADROOM = 3; // a limit further above the peak than this would flatten the chart

const valueAt = (steps, time) => steps.findLast(([from]) => from <= time)?.[1];

class Chart {
  constructor(data, axis, seconds) {
    Object.assign(this, data, { axis, seconds });
    const limits = this.limits.map(([, limit]) => limit);
    const near = limits.filter((limit) => this.inDollars || limit <= HEADROOM * this.peak);
    this.top = near.reduce((a, b) => Math.max(a, b), this.peak || 1);
    this.canvas = element("canvas");
    const caption = element("small", "", this.#peakWords(), ...this.#limitWords(limits));
    const label = element("div", "label", element("span", "", this.label), caption);
    byId("charts").append(element("div", "line chart", label, this.canvas));
  }

  #amount(value) {
    return this.inDollars ? dollars(value) : number(value);
  }

  #peakWords() {
    const queue = this.queued.reduce((most, [, count]) => Math.max(most, count), 0);
    return `peak ${this.#amount(this.peak)}${queue ? `, ${number(queue)} queued` : ""}`;
  }

  #limitWords(limits) {
    if (!limits.length) return [];
    const changes = limits.filter((limit, index) => limit !== limits[index - 1]);
    const words = changes.map((limit) => (limit === null ? "∞" : this.#amount(limit)));
    if (words.length > 3) words.splice(1, words.length - 2, "…");
    const gate = element("span", "gate", this.gate ? `${this.gate} ` : "");
    return [" · ", gate, `limit ${words.join(" → ")}`];
  }

  wordsAt(time) {
    const limit = valueAt(this.limits, time);
    const queue = valueAt(this.queued, time);
    return [
      this.#amount(valueAt(this.counts, time) ?? 0),
      limit ? ` of ${this.#amount(limit)}` : "",
      queue ? `, ${number(queue)} queued` : "",
    ].join("");
  }

  /** Each step's left and right edge, and its value. */
  *#stretches(steps) {
    for (const [index, [time, value]] of steps.entries()) {
      yield [this.axis.x(time), this.axis.x(steps[index + 1]?.[0] ?? this.seconds), value];
    }
  }

  /** The highest count in each column of pixels, so that no brief peak is lost. */
  #columns() {
    const columns = new Float64Array(Math.ceil(this.axis.width));
    for (const [left, right, count] of this.#stretches(this.counts)) {
      const end = Math.min(Math.max(right, left + 1), columns.length);
      for (let x = Math.max(left, 0); x < end; x++) columns[x] = Math.max(columns[x], count);
    }
    return columns;
  }

  draw() {
    const pen = penFor(this.canvas, 1);
    const room = this.canvas.clientHeight - 6;
    const height = (count) => Math.ceil((count / this.top) * room);
    this.axis.paintGrid(pen);

    const columns = this.#columns();
    const limits = new Float64Array(columns.length).fill(Infinity);
    const limitLine = new Path2D();
    for (const [left, right, limit] of this.#stretches(this.limits)) {
      limits.fill(limit ?? Infinity, Math.max(left, 0), Math.max(right, 0));
      if (limit === null || limit > this.top) continue;
      limitLine.moveTo(left, -height(limit) - 0.5);
      limitLine.lineTo(right, -height(limit) - 0.5);
    }

    for (let left = 0, right = 1; left < columns.length; left = right++) {
      const [count, limit] = [columns[left], limits[left]];
      while (columns[right] === count && limits[right] === limit) right++;
      if (!count) continue;
      pen.fillStyle = colour(count >= limit ? "full" : "count");
      pen.fillRect(left, -height(count), right - left, height(count));
      pen.fillStyle = colour(count >= limit ? "full" : "running");
      pen.fillRect(left, -height(count), right - left, 1);
    }
    paintLimit(pen, limitLine);

    pen.fillStyle = colour("queued");
    for (const [left, right, queue] of this.#stretches(this.queued)) {
      if (queue) pen.fillRect(left, -3, Math.max(right - left, 1), 3);
    }
  }
}
