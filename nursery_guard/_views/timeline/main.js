// Builds the page, and connects the pointer and the keyboard to it.

const data = JSON.parse(byId("data").textContent);
const main = document.querySelector("main");
const axis = new Axis(document.querySelector("#axis canvas"), data.seconds);
const charts = data.charts.map((chart) => new Chart(chart, axis, data.seconds));
const outline = new Outline(data.rows);
const list = new RowList(outline, axis);

function redraw() {
  hideDetails();
  axis.measure();
  axis.draw();
  for (const chart of charts) chart.draw();
  list.repaint();
  list.fill();
}

/** Make an action that changes the time in view. */
const moving = (change) => (argument) => {
  change(argument);
  redraw();
};

/** Make an action that changes which rows are listed. */
const listing = (change) => (argument) => {
  change(argument);
  hideDetails();
  list.rebuild();
};

const zoomIn = moving(() => axis.zoom(2));
const zoomOut = moving(() => axis.zoom(0.5));
const fitAll = moving(() => axis.show(0, axis.whole));
const fitRow = moving((row) => axis.show(row.start, row.end - row.start || axis.span / 2));
const pan = moving((pixels) => axis.pan(pixels));
const toggle = listing((row) => outline.fold(row, !row.folded));

byId("in").onclick = zoomIn;
byId("out").onclick = zoomOut;
byId("fit").onclick = fitAll;
byId("fold").onclick = listing(() => outline.foldAll(true));
byId("unfold").onclick = listing(() => outline.foldAll(false));
byId("filter").oninput = byId("chain").onchange = listing(() => {
  outline.filter(byId("filter").value, byId("chain").checked);
  list.box.scrollTop = 0;
});

// The pointer

const rowAt = (event) => event.target.closest(".row")?.row;
const onAxis = (event) => event.target.matches("canvas");
let draggedTo = null;

function point(event) {
  hideDetails();
  const row = rowAt(event);
  const time = onAxis(event) ? clamp(axis.timeAt(event.clientX), 0, data.seconds) : NaN;
  if (onAxis(event)) {
    byId("hairline").hidden = false;
    byId("hairline").style.left = `${axis.left + axis.x(time)}px`;
  } else if (!row) return;
  const parts = row ? rowDetails(row, data.messages, axis, time) : chartDetails(charts, axis, time);
  showDetails(parts, event.clientX, event.clientY);
}

main.onpointerdown = (event) => {
  if (!onAxis(event) || event.button) return;
  draggedTo = event.clientX;
  event.target.setPointerCapture(event.pointerId);
};
main.onlostpointercapture = () => (draggedTo = null);
main.onpointermove = (event) => {
  if (draggedTo === null) return point(event);
  pan(draggedTo - event.clientX);
  draggedTo = event.clientX;
};
main.onpointerleave = hideDetails;
main.onclick = (event) => {
  const row = rowAt(event);
  if (row) list.moveTo(outline.listed.indexOf(row));
  if (row?.below && !onAxis(event)) toggle(row);
  else point(event); // a finger cannot hover
};
main.ondblclick = (event) => {
  if (onAxis(event) && rowAt(event)) fitRow(rowAt(event));
};
main.onwheel = (event) => {
  if (event.ctrlKey || event.metaKey) {
    axis.zoom(2 ** (-event.deltaY / 200), axis.timeAt(event.clientX));
    redraw();
  } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    pan(event.deltaX || event.deltaY);
  } else return;
  event.preventDefault();
};
list.box.onwheel = hideDetails;
list.box.onscroll = () => list.fill();

// The keyboard

function visit(place) {
  const { row, firstChild: label } = list.moveTo(place);
  const { right, bottom } = label.getBoundingClientRect();
  hideDetails();
  showDetails(rowDetails(row, data.messages, axis, NaN), right, bottom - 8);
}

list.box.onkeydown = (event) => {
  const row = list.current;
  if (!row || event.ctrlKey || event.metaKey || event.altKey) return;
  const place = outline.listed.indexOf(row);
  const page = Math.floor(list.box.clientHeight / ROW_HEIGHT);
  const open = row.below > 0 && !row.folded;
  const keys = {
    ArrowUp: () => visit(place - 1),
    ArrowDown: () => visit(place + 1),
    PageUp: () => visit(place - page),
    PageDown: () => visit(place + page),
    Home: () => visit(0),
    End: () => visit(Infinity),
    ArrowLeft: () => (open ? toggle(row) : visit(outline.listed.indexOf(row.parent ?? row))),
    ArrowRight: () => (row.folded ? toggle(row) : visit(open ? place + 1 : place)),
    ShiftArrowLeft: () => pan(-axis.width / 5),
    ShiftArrowRight: () => pan(axis.width / 5),
    " ": () => toggle(row),
    Enter: () => fitRow(row),
    Escape: hideDetails,
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: fitAll,
  };
  const action = (event.shiftKey && keys[`Shift${event.key}`]) || keys[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};
list.box.onblur = hideDetails;

// The first drawing

byId("totals").textContent = data.rows.length ? totals(data) : "Nothing happened in this trace.";
for (const note of data.notes) byId("notes").append(element("li", "", note));
drawLegend();
redraw();
list.rebuild();
new ResizeObserver(redraw).observe(main);
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  colours.clear();
  drawLegend();
  redraw();
};
