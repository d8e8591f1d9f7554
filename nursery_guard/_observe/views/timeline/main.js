// Builds the page, and holds the actions that the controls, the pointer and the keyboard share.

const BLANK_ROW = {
  own: {},
  subtree: {},
  requests: 0,
  critical: false,
  chain: [],
  refusals: [],
  incidents: [],
  transcript: [],
};

const data = JSON.parse(byId("data").textContent);
for (const tree of data.trees) {
  tree.rows = tree.rows.map((row) => Object.assign({ tree }, BLANK_ROW, row));
  if (data.trees.length > 1) tree.rows[0].name = tree.label;
}

const main = document.querySelector("main");
const axis = new Axis(document.querySelector("#axis canvas"), data.seconds);
const outline = new Outline(data.trees.flatMap((tree) => tree.rows), data.messages);
const list = new RowList(outline, axis);
let chartedTree = null;
let charts = [];
let pinned = null; // what the panel shows: a row, "summary" or "keys"
let placeBeforeFilter = null;
let chosenWhileFiltering = null;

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
  hideDetails();
  list.rearrange(() => change(argument));
};

const zoomIn = moving(() => axis.zoom(2));
const zoomOut = moving(() => axis.zoom(0.5));
const fitAll = moving(() => axis.show(0, axis.whole));
const fitRow = moving((row) => axis.show(row.start, row.end - row.start || axis.span / 2));
const pan = moving((pixels) => axis.pan(pixels));
const toggle = listing((row) => outline.toggle(row));

function chartTree(tree) {
  if (!tree || tree === chartedTree) return;
  chartedTree = tree;
  byId("tree").selectedIndex = data.trees.indexOf(tree);
  byId("charts").replaceChildren();
  charts = tree.charts.map((chart) => new Chart(chart, axis, tree.seconds));
  if (pinned === "summary") pinSummary();
  redraw();
}

/** Make the row at a place the current one, and give its line. */
function select(place) {
  const line = list.moveTo(place);
  if (outline.filtering) chosenWhileFiltering = line.row;
  chartTree(line.row.tree);
  return line;
}

function pinRow(row) {
  pinned = row;
  pinDetails(fullDetails(row, data.messages, axis, outline));
}

function pinSummary() {
  pinned = "summary";
  const heading = data.trees.length > 1 ? `Summary of ${chartedTree.label}` : "Summary";
  const lines = [...(chartedTree?.summary ?? []), ...data.summary];
  pinDetails([element("strong", "", heading), ...lines.map(reportLine)]);
}

function closePanel() {
  pinned = null;
  byId("panel").hidden = true;
}

function unpin() {
  closePanel();
  list.box.focus();
}

/** Go to a tree that was picked in the comparison, and open it. */
function showTree({ rows: [root] }) {
  if (!root.listed) {
    byId("filter").value = "";
    byId("chain").checked = false;
    applyFilter();
    rememberControls();
  }
  if (root.children.length && !outline.isExpanded(root)) toggle(root);
  const place = outline.listed.indexOf(root);
  select(place);
  list.scrollTo(place * list.height);
}

function applyFilter() {
  if (!outline.filtering) placeBeforeFilter = { top: list.box.scrollTop, chosen: list.chosen };
  const chosen = chosenWhileFiltering?.listed ? chosenWhileFiltering : null;
  const offset = chosen && list.offsetOf(chosen);
  hideDetails();
  outline.filter(byId("filter").value, byId("chain").checked);
  if (pinned?.spans) {
    if (outline.filtering && !pinned.matches) closePanel();
    else pinRow(pinned);
  }
  if (outline.filtering) {
    list.rebuild();
    list.scrollTo(0);
    return;
  }
  // Stay with a row that was chosen among the matches. Without one, go back to the earlier place.
  if (chosen) outline.reveal(chosen);
  list.chosen = chosen ?? placeBeforeFilter.chosen;
  list.current = outline.listed[0];
  list.rebuild();
  if (chosen) list.scrollTo(list.box.scrollTop + list.offsetOf(chosen) - offset);
  else list.scrollTo(placeBeforeFilter.top);
  chosenWhileFiltering = null;
}

const sortByCost = listing((byCost) => {
  byId("cost").ariaPressed = byCost;
  outline.sort(byCost);
});

// The browser would refill the controls after Back, and tell no script. So it is asked not to
// (autocomplete="off"), and they are kept in the history entry instead.

function rememberControls() {
  const controls = { text: byId("filter").value, chain: byId("chain").checked };
  history.replaceState({ ...controls, byCost: outline.byCost }, "");
}

function restoreControls() {
  const { text = "", chain = false, byCost = false } = history.state ?? {};
  byId("filter").value = text;
  byId("chain").checked = chain;
  sortByCost(byCost);
  applyFilter();
}

byId("in").onclick = zoomIn;
byId("out").onclick = zoomOut;
byId("fit").onclick = fitAll;
byId("fold").onclick = listing(() => outline.foldAll(true));
byId("unfold").onclick = listing(() => outline.foldAll(false));
byId("tree").onchange = () => chartTree(data.trees[byId("tree").selectedIndex]);
byId("unpin").onclick = unpin;
byId("summary").onclick = () => {
  pinSummary();
  byId("panel").focus();
};
byId("filter").oninput = byId("chain").onchange = () => {
  applyFilter();
  rememberControls();
};
byId("cost").onclick = () => {
  sortByCost(!outline.byCost);
  if (!list.chosen) list.scrollTo(0);
  rememberControls();
};

// The first drawing

drawHeader(data, outline.rows);
drawLegend(outline.rows);
main.classList.toggle("free", !outline.rows.some((row) => outline.cost(row)));
byId("picker").hidden = data.trees.length < 2;
byId("tree").append(...data.trees.map((tree) => element("option", "", tree.label)));
if (data.trees.length > 1) drawComparison(data.trees, showTree);
if (data.trees.length > MOST_UNFOLDED) outline.foldAll(true);
chartTree(data.trees[0]);
redraw();
restoreControls();
new ResizeObserver(redraw).observe(main);
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  colours.clear();
  drawLegend(outline.rows);
  redraw();
};
