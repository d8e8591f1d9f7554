// Numbers as words, and words as elements.

const byId = (id) => document.getElementById(id);

/** Strings among `children` become text nodes, so nothing from a trace is ever read as markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const spoken = (state) => state.replace("_", " ");

/** A length of time, to about three figures. */
function duration(seconds) {
  return instant(seconds, seconds >= 60 ? 1 : seconds / 100, true);
}

/** A time, with enough digits to tell it from one that is `step` away. */
function instant(seconds, step, small = step < 0.1) {
  if (seconds <= 0) return "0s";
  const rounded = (value, unit) => {
    const digits = Math.max(0, Math.ceil(-Math.log10(step / unit) - 1e-9));
    return Number((value / unit).toFixed(Math.min(digits, 6)));
  };
  if (small && seconds < 1) return `${rounded(seconds, 0.001)}ms`;
  const all = rounded(seconds, 1);
  const minutes = Math.floor(all / 60);
  const parts = { h: Math.floor(minutes / 60), m: minutes % 60, s: rounded(all % 60, 1) };
  const words = Object.entries(parts).filter(([, value]) => value);
  return words.map(([unit, value]) => value + unit).join(" ") || "0s";
}

/** How many of `items` have each key. */
function tally(items, key) {
  const counts = new Map();
  for (const item of items) counts.set(key(item), (counts.get(key(item)) ?? 0) + 1);
  return counts;
}

function totals({ rows, seconds, usage }) {
  const subagents = rows.filter((row) => row.kind === "subagent");
  const monitors = rows.filter((row) => row.kind === "monitor").length;
  const resumes = subagents.filter((row) => row.run > 1).length;
  const refusals = rows.reduce((sum, row) => sum + row.refusals.length, 0);
  const outcomes = tally(subagents, (row) => row.outcome);
  outcomes.delete("completed");
  const parts = [
    duration(seconds),
    counted(subagents.length - resumes, "subagent"),
    resumes && counted(resumes, "resume"),
    ...[...outcomes].map(([outcome, count]) => `${number(count)} ${spoken(outcome)}`),
    monitors && counted(monitors, "monitor"),
    refusals && counted(refusals, "refusal"),
    usage,
  ];
  return parts.filter(Boolean).join(" · ");
}
