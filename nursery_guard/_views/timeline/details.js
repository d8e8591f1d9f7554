// The box of details beside the pointer.

const MOST_MESSAGES = 3;
const REACH = 7; // in pixels: how near the pointer a refusal counts as pointed at

function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  const cells = known.map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  return element("dl", "", ...cells.flat());
}

/** About a row. `time` is where the pointer is, or NaN if it is not on the time axis. */
function rowDetails(row, messages, axis, time) {
  const near = row.refusals.filter(([at]) => Math.abs(at - time) <= REACH * axis.secondsPerPixel);
  const when = (at) => instant(at, Math.min(axis.secondsPerPixel, (row.end - row.start) / 10 || 1));
  if (near.length) {
    const title = `${counted(near.length, "refusal")} at ${when(near[0][0])}`;
    return [element("strong", "", title), ...refusalNotes(near, messages)];
  }
  const times = [...secondsByState(row)].filter(([, seconds]) => seconds > 0);
  const gates = [...tally(row.refusals, ([, gate]) => gate)];
  const last = row.outcome === "unfinished" ? ` (${row.spans.at(-1)[2]})` : "";
  return [
    element("strong", "", row.name),
    facts([
      ["id", row.id + (row.run > 1 ? `, run ${row.run}` : "")],
      ["model", row.model],
      ["start", when(row.start)],
      ["end", `${spoken(row.outcome)}${last} after ${duration(row.end - row.start)}`],
      ...times.map(([state, seconds]) => [state, duration(seconds)]),
      ["own usage", row.own],
      ["subtree usage", row.subtree !== row.own && row.subtree],
      ["refusals", gates.map(([gate, count]) => `${number(count)} by ${gate}`).join(", ")],
    ]),
    ...(row.error ? [element("p", "", row.error)] : []),
    ...refusalNotes(row.refusals, messages),
  ];
}

/** One note for each different message. */
function refusalNotes(refusals, messages) {
  const counts = [...tally(refusals, (refusal) => refusal[3])];
  const notes = counts.slice(0, MOST_MESSAGES).map(([message, count]) => {
    const [, , name] = refusals.find((refusal) => refusal[3] === message);
    const who = count > 1 ? `${name} and ${number(count - 1)} more` : name;
    return element("p", "", element("b", "", `Refused ${who}: `), messages[message]);
  });
  const more = counts.length - notes.length;
  return more ? [...notes, element("p", "", counted(more, "other message"))] : notes;
}

function chartDetails(charts, axis, time) {
  return [
    element("strong", "", `At ${instant(time, axis.secondsPerPixel)}`),
    facts(charts.map((chart) => [chart.label, chart.wordsAt(time)])),
  ];
}

/** Show them beside a point, on whichever side has room. */
function showDetails(parts, x, y) {
  const box = byId("details");
  box.replaceChildren(...parts);
  box.hidden = false;
  const place = (at, size, room) => Math.max(8, at + size + 22 < room ? at + 14 : at - size - 14);
  box.style.left = `${place(x, box.offsetWidth, innerWidth)}px`;
  box.style.top = `${place(y, box.offsetHeight, innerHeight)}px`;
}

function hideDetails() {
  byId("details").hidden = byId("hairline").hidden = true;
}
