// What the keys do, and the list of them.

const KEY_LIST = [
  ["/", "Go to the filter. Enter goes from there to the first match."],
  ["?", "Show this list"],
  ["Esc", "Close the details"],
  ["Tab", "Reach the rows, for the keys below, and then the pinned details"],
  ["Up, Down, Page Up, Page Down, Home, End", "Move among the rows"],
  ["Left, Right, Space", "Fold or unfold"],
  ["P", "Pin the row's details"],
  ["Enter", "Zoom to the row"],
  ["+, -, 0", "Zoom in, out, or to the whole run"],
  ["Shift+Left, Shift+Right", "Pan"],
];
const POINTER_LIST = [
  ["Hover", "See a row, a refusal or the counts at an instant"],
  ["Click a bar", "Pin the row's details"],
  ["Click a name", "Fold or unfold"],
  ["Double-click a bar", "Zoom to the row"],
  ["Ctrl+scroll", "Zoom"],
  ["Drag, or scroll sideways", "Pan"],
];

function pinKeys() {
  pinned = "keys";
  pinDetails([
    element("strong", "", "Keys"),
    facts(KEY_LIST),
    element("br"),
    element("strong", "", "Pointer"),
    facts(POINTER_LIST),
  ]);
  byId("panel").focus();
}

/** Go to a row and tell of it: in the panel, if that shows a row, or else beside it. */
function visit(place) {
  const { row, firstChild: label } = select(place);
  if (pinned?.spans) return pinRow(row);
  const { right, bottom } = label.getBoundingClientRect();
  hideDetails();
  showDetails(briefDetails(row, data.messages, axis, NaN), right, bottom - 8);
}

const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey;

list.box.onkeydown = (event) => {
  const row = list.current;
  if (!row || hasModifier(event)) return;
  const place = outline.listed.indexOf(row);
  const page = Math.floor(list.box.clientHeight / list.height);
  const open = row.children.length > 0 && outline.isExpanded(row);
  const closed = row.children.length > 0 && !open;
  const pin = () => {
    pinRow(row);
    byId("panel").focus();
  };
  const keys = {
    ArrowUp: () => visit(place - 1),
    ArrowDown: () => visit(place + 1),
    PageUp: () => visit(place - page),
    PageDown: () => visit(place + page),
    Home: () => visit(0),
    End: () => visit(Infinity),
    ArrowLeft: () => (open ? toggle(row) : visit(outline.listed.indexOf(row.parent ?? row))),
    ArrowRight: () => (closed ? toggle(row) : visit(open ? place + 1 : place)),
    ShiftArrowLeft: () => pan(-axis.width / 5),
    ShiftArrowRight: () => pan(axis.width / 5),
    " ": () => toggle(row),
    Enter: () => fitRow(row),
    p: pin,
    P: pin,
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

byId("filter").onkeydown = (event) => {
  const first = outline.listed.findIndex((row) => row.matches);
  if (event.key !== "Enter" || first < 0) return;
  list.box.focus();
  visit(first);
};

document.onkeydown = (event) => {
  if (event.target.matches("#filter, select") || hasModifier(event)) return;
  const keys = {
    "/": () => byId("filter").select(),
    "?": pinKeys,
    Escape: () => (pinned ? unpin() : hideDetails()),
  };
  if (!keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
};
byId("keys").onclick = pinKeys;
