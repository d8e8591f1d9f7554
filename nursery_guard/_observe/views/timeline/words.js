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

/** With four decimals, or as many as it takes to show two figures. */
function dollars(usd) {
  const digits = usd > 0 ? Math.max(4, 1 - Math.floor(Math.log10(usd))) : 4;
  if (digits > 20) return `$${usd.toExponential(1)}`;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${usd.toLocaleString("en", options)}`;
}

/** A usage in words. It is empty if nothing was used. */
function spending({ tokens, money }) {
  return [tokens && `${number(tokens)} tokens`, money].filter(Boolean).join(", ");
}

/** What a usage sorts by. A cost that is wholly unknown must not pass for a cheap one. */
const dollarRank = ({ usd, unpriced }) => usd || (unpriced ? Number.MAX_VALUE : 0);
