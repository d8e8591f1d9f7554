// What each state and end looks like, for the rows and the legend alike.

const BAR_HEIGHTS = { queued: 8, running: 14, throttled: 6, waiting: 4, stopping: 11 };

// Each is a colour and an outline around (0, 0).
const MARKS = {
  completed: ["good", new Path2D("M-3.5 0 l2.5 3 l4.5 -6.5")],
  failed: ["bad", new Path2D("M-3.5 -3.5 l7 7 m0 -7 l-7 7")],
  timed_out: ["bad", new Path2D("M-3.5 -4.5 h7 l-7 9 h7 z")],
  cancelled: ["faint", new Path2D("M-3.5 -3.5 h7 v7 h-7 z")],
  unfinished: ["faint", new Path2D("M-4 -3.5 l3.5 3.5 l-3.5 3.5 M0.5 -3.5 l3.5 3.5 l-3.5 3.5")],
};
const INCIDENT = "failed request, pause, fallback or compaction";
const REFUSAL = new Path2D("M-5 -11 h10 l-5 9 z");

// Kept, because each reading makes the browser bring the page's styles up to date.
const colours = new Map();

function colour(name) {
  if (!colours.has(name)) {
    colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`));
  }
  return colours.get(name);
}

/** Clear a canvas, and give a pen for it that has y = 0 at the share `origin` of its height. */
function penFor(canvas, origin, width = canvas.clientWidth, height = canvas.clientHeight) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(0, Math.round(height * origin));
  return pen;
}

function paintBar(pen, state, left, right) {
  pen.fillStyle = colour(state);
  pen.fillRect(left, -Math.ceil(BAR_HEIGHTS[state] / 2), right - left, BAR_HEIGHTS[state]);
}

function paintEnd(pen, outcome, x) {
  const [name, path] = MARKS[outcome];
  pen.save();
  pen.translate(x, 0);
  Object.assign(pen, { strokeStyle: colour(name), lineWidth: 1.8, lineJoin: "round" });
  pen.stroke(path);
  pen.restore();
}

function paintRefusal(pen, x, y = 0) {
  pen.save();
  pen.translate(x, y);
  Object.assign(pen, { strokeStyle: colour("paper"), fillStyle: colour("bad"), lineWidth: 2 });
  pen.stroke(REFUSAL);
  pen.fill(REFUSAL);
  pen.restore();
}

function paintIncident(pen, x, y = 8) {
  pen.fillStyle = colour("bad");
  pen.fill(new Path2D(`M${x} ${y - 3} l3 3 l-3 3 l-3 -3 z`));
}

function paintLimit(pen, path) {
  pen.save();
  pen.strokeStyle = colour("bad");
  pen.setLineDash([4, 3]);
  pen.stroke(path);
  pen.restore();
}

/** It leaves out the kinds of bar and mark that no row has. */
function drawLegend(rows) {
  const used = new Set(["critical chain", "limit", "at the limit"]);
  for (const row of rows) {
    for (const [, , activity] of row.spans) used.add(activity);
    used.add(spoken(row.outcome));
    if (row.refusals.length) used.add("refusal");
    if (row.incidents.length) used.add(INCIDENT);
  }
  const swatch = (name) => (pen) => {
    pen.fillStyle = colour(name);
    pen.fillRect(0, -7, 18, 14);
  };
  const entries = [
    ...Object.keys(BAR_HEIGHTS).map((state) => [state, (pen) => paintBar(pen, state, 0, 18)]),
    ...Object.keys(MARKS).map((outcome) => [spoken(outcome), (pen) => paintEnd(pen, outcome, 11)]),
    ["refusal", (pen) => paintRefusal(pen, 11, 7)],
    [INCIDENT, (pen) => paintIncident(pen, 11, 0)],
    ["critical chain", swatch("chain")],
    ["limit", (pen) => paintLimit(pen, new Path2D("M0 0.5 h18"))],
    ["at the limit", swatch("full")],
  ];
  const shown = entries.filter(([words]) => used.has(words));
  const items = shown.map(([words, paint]) => {
    const canvas = element("canvas");
    paint(penFor(canvas, 0.5, 18, 18));
    return element("li", "", canvas, words);
  });
  byId("legend").replaceChildren(...items);
}
