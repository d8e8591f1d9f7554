// Details: in brief beside the pointer, and in full in the panel.

const MOST_MESSAGES = 3;
const MOST_NAMES = 8;
const LONGEST_UNFOLDED = 600; // in characters
const REACH = 7; // in pixels: how near the pointer a refusal counts as pointed at

function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  const cells = known.map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  return element("dl", "", ...cells.flat());
}

const trouble = (...parts) => element("p", "trouble", ...parts);

/** A time in a row's life, with enough digits for that row and for the zoom. */
function timeIn(row, axis, time) {
  return instant(time, Math.min(axis.secondsPerPixel, (row.end - row.start) / 10 || 1));
}

function rowFacts(row, axis) {
  const times = secondsBy(row, (activity, reason) => (reason ? `${activity} ${reason}` : activity));
  const gates = [...tally(row.refusals, (refusal) => refusal.gate)];
  const last = row.outcome === "unfinished" ? ` (${row.spans.at(-1)[2]})` : "";
  const [own, subtree] = [spending(row.own), spending(row.subtree)];
  return [
    element("strong", "", row.name),
    facts([
      ["id", row.id + (row.run > 1 ? `, run ${row.run}` : "")],
      ["agent", row.agent],
      ["task id", row.task],
      ["model", row.model],
      ["start", timeIn(row, axis, row.start)],
      ["end", `${spoken(row.outcome)}${last} after ${duration(row.end - row.start)}`],
      ...[...times].map(([doing, seconds]) => [doing, seconds > 0 && duration(seconds)]),
      ["critical chain", chainWords(row)],
      ["requests", row.requests && number(row.requests)],
      ["own usage", own],
      ["subtree usage", subtree !== own && subtree],
      ["all its runs", row.allRuns && spending(row.allRuns)],
      ["budget", row.budget],
      ["refusals", gates.map(([gate, count]) => `${number(count)} by ${gate}`).join(", ")],
    ]),
    ...(row.error ? [trouble(row.error)] : []),
  ];
}

function chainWords(row) {
  const seconds = row.chain.reduce((sum, [start, end]) => sum + end - start, 0);
  const notes = [row.blocked, row.inferred && "inferred from the order of events"];
  return [seconds > 0 && duration(seconds), ...notes].filter(Boolean).join("; ");
}

/** The refusals that have each message, by the number of that message. */
function byMessage(refusals) {
  const groups = new Map();
  for (const refusal of refusals) {
    if (!groups.has(refusal.message)) groups.set(refusal.message, []);
    groups.get(refusal.message).push(refusal);
  }
  return [...groups];
}

/** In brief. `time` is where the pointer is, or NaN if it is not on the time axis. */
function briefDetails(row, messages, axis, time) {
  const near = row.refusals.filter((each) => {
    return Math.abs(each.time - time) <= REACH * axis.secondsPerPixel;
  });
  if (near.length) {
    const title = `${counted(near.length, "refusal")} at ${timeIn(row, axis, near[0].time)}`;
    return [element("strong", "", title), ...briefRefusals(near, messages)];
  }
  const incidents = row.incidents.slice(0, MOST_MESSAGES);
  return [
    ...rowFacts(row, axis),
    ...incidents.map(([, message]) => trouble(messages[message])),
    ...leftOut(row.incidents.length - incidents.length),
    ...briefRefusals(row.refusals, messages),
    ...(row.transcript.length ? [element("p", "", "Click, or press P, to read what it said.")] : []),
  ];
}

function briefRefusals(refusals, messages) {
  let shown = 0;
  const notes = byMessage(refusals)
    .slice(0, MOST_MESSAGES)
    .map(([message, group]) => {
      const names = group.slice(0, MOST_NAMES).map((refusal) => refusal.name);
      shown += names.length;
      return trouble(element("b", "", `Refused ${names.join(", ")}: `), messages[message]);
    });
  return [...notes, ...leftOut(refusals.length - shown)];
}

function leftOut(count) {
  return count ? [trouble(`And ${number(count)} more. Click, or press P, to read them all.`)] : [];
}

/** In full. Each list is one block of text, so that thousands of entries take one element. */
function fullDetails(row, messages, axis, outline) {
  const at = (time) => timeIn(row, axis, time);
  const refusalList = (title, refusals) => {
    const groups = byMessage(refusals).map(([message, group]) => {
      const names = group.map((refusal) => `${refusal.name} at ${at(refusal.time)}`);
      return `Refused ${names.join(", ")}:\n${messages[message]}`;
    });
    return groups.length ? [trouble(element("b", "", `${title}\n`), groups.join("\n\n"))] : [];
  };
  const isWanted = (refusal) => outline.wanted !== "" && outline.finds(refusal);
  const found = row.refusals.filter(isWanted);
  const others = row.refusals.filter((refusal) => !isWanted(refusal));
  const incidents = row.incidents.map(([time, message]) => `${at(time)}: ${messages[message]}`);
  return [
    ...rowFacts(row, axis),
    ...(incidents.length ? [trouble(incidents.join("\n"))] : []),
    ...refusalList(`${counted(found.length, "refusal")} found by the filter`, found),
    ...refusalList(counted(others.length, found.length ? "other refusal" : "refusal"), others),
    ...row.transcript.map((part) => transcriptPart(part, outline.wanted)),
  ];
}

/** A part of a conversation. What the filter finds in it is marked, and is never folded away. */
function transcriptPart([heading, text], wanted) {
  if (!text) return element("h2", "", heading);
  const at = wanted ? text.toLowerCase().indexOf(wanted) : -1;
  const end = at + wanted.length;
  const pieces =
    at < 0 ? [text] : [text.slice(0, at), element("mark", "", text.slice(at, end)), text.slice(end)];
  const part = element("details", "", element("summary", "", heading), element("p", "", ...pieces));
  part.open = at >= 0 || text.length <= LONGEST_UNFOLDED || ["Prompt", "Answer"].includes(heading);
  return part;
}

/** A line of the text summary. One with no indent is a heading. */
function reportLine(text) {
  const indent = text.search(/\S/);
  const [first, ...rest] = text.trim().split("  ");
  const line = indent
    ? element("p", "report", text.trim())
    : element("p", "report heading", element("b", "", first), ` ${rest.join(" ")}`);
  line.style.marginLeft = `${indent / 2}em`;
  return line;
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

/** Show them in the panel, where they stay until it is closed or something else is pinned. */
function pinDetails(parts) {
  hideDetails();
  byId("pinned").replaceChildren(...parts);
  byId("panel").hidden = false;
  byId("panel").scrollTop = 0;
  byId("pinned").querySelector("mark")?.scrollIntoView({ block: "nearest" });
}
