// The stretch of time in view, which the charts and the rows share.

const MARGIN = { left: 10, right: 22 }; // room for the marks at either end
const SHORTEST_VIEW = 1e-5;
const CLOCK_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600];

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

class Axis {
  constructor(canvas, seconds) {
    this.canvas = canvas;
    this.whole = Math.max(seconds || 1, SHORTEST_VIEW);
    this.show(0, this.whole);
  }

  measure() {
    ({ left: this.left, width: this.width } = this.canvas.getBoundingClientRect());
  }

  get secondsPerPixel() {
    return this.span / Math.max(1, this.width - MARGIN.left - MARGIN.right);
  }

  /** Where on a canvas a time is. One far out of view is brought to just outside it. */
  x(time) {
    const x = Math.round(MARGIN.left + (time - this.from) / this.secondsPerPixel);
    return clamp(x, -30, this.width + 30);
  }

  timeAt(clientX) {
    return this.from + (clientX - this.left - MARGIN.left) * this.secondsPerPixel;
  }

  show(from, span) {
    this.span = clamp(span, SHORTEST_VIEW, this.whole);
    this.from = clamp(from, 0, this.whole - this.span);
  }

  zoom(factor, about = this.from + this.span / 2) {
    const span = clamp(this.span / factor, SHORTEST_VIEW, this.whole);
    this.show(about - ((about - this.from) * span) / this.span, span);
  }

  pan(pixels) {
    this.show(this.from + pixels * this.secondsPerPixel, this.span);
  }

  /** The round length of time from one tick to the next. */
  get step() {
    const least = 80 * this.secondsPerPixel;
    const clock = least > 10 && CLOCK_STEPS.find((step) => step >= least);
    const unit = least > 10 ? 3600 : 1;
    const power = unit * 10 ** Math.floor(Math.log10(least / unit));
    return clock || power * [1, 2, 5, 10].find((times) => times * power >= least);
  }

  ticks() {
    const { step } = this;
    const first = Math.ceil(this.from / step);
    const count = Math.floor((this.from + this.span) / step + 1e-9) - first + 1;
    return Array.from({ length: count }, (_, index) => (first + index) * step);
  }

  paintGrid(pen) {
    pen.fillStyle = colour("grid");
    for (const time of this.ticks()) pen.fillRect(this.x(time), -100, 1, 200);
  }

  draw() {
    const pen = penFor(this.canvas, 0.5);
    this.paintGrid(pen);
    pen.font = `11px ${getComputedStyle(this.canvas).fontFamily}`;
    pen.fillStyle = colour("faint");
    let free = 0;
    for (const time of this.ticks()) {
      const words = instant(time, this.step);
      const left = this.x(time) + 4;
      const right = left + pen.measureText(words).width;
      if (left < free || right > this.width) continue;
      pen.fillText(words, left, 4);
      free = right + 8;
    }
  }
}
