// What the pointer does.

const CLICK_SLACK = 4; // in pixels: a press that moves further is a drag, and pins nothing

const rowAt = (event) => event.target.closest(".row")?.row;
const onAxis = (event) => event.target.matches("canvas");
let pressedAt = null;
let draggedTo = null;

function point(event) {
  hideDetails();
  const row = rowAt(event);
  if (!row && !onAxis(event)) return;
  const time = onAxis(event) ? clamp(axis.timeAt(event.clientX), 0, data.seconds) : NaN;
  if (onAxis(event)) {
    byId("hairline").hidden = false;
    byId("hairline").style.left = `${axis.left + axis.x(time)}px`;
  }
  const parts = row
    ? briefDetails(row, data.messages, axis, time)
    : chartDetails(charts, axis, time);
  showDetails(parts, event.clientX, event.clientY);
}

main.onpointerdown = (event) => {
  if (!onAxis(event) || event.button) return;
  pressedAt = draggedTo = event.clientX;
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
  if (!row) return point(event); // a finger cannot hover
  if (onAxis(event) && Math.abs(event.clientX - pressedAt) > CLICK_SLACK) return;
  select(outline.listed.indexOf(row));
  if (row.children.length && !onAxis(event)) toggle(row);
  else pinRow(row);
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
