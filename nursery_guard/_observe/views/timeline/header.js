// What is above the timeline: the totals, the warnings, and the table that compares trees.

const MOST_UNFOLDED = 10; // with more trees, the table gets half the page and each tree one row
const LINES_AT_ONCE = 400; // of the table: thousands would take the browser seconds to lay out

// Each is a heading, the value that a tree sorts by, and that value in words.
const COLUMNS = [
  ["Tree", (tree) => tree.label, String],
  ["End", (tree) => tree.rows[0].outcome, spoken],
  ["Time", (tree) => tree.seconds, duration],
  ...["Subagents", "Failed", "Refused", "Requests"].map((heading) => {
    return [heading, (tree) => tree.counts[heading.toLowerCase()], number];
  }),
  ["Tokens", (tree) => tree.usage.tokens ?? 0, number],
  ["Cost", (tree) => dollarRank(tree.usage), (_, tree) => tree.usage.money ?? ""],
];
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

function totals({ trees, seconds, usage }, rows) {
  const subagents = rows.filter((row) => row.kind === "subagent");
  const monitors = rows.filter((row) => row.kind === "monitor").length;
  const resumes = subagents.filter((row) => row.run > 1).length;
  const requests = rows.reduce((sum, row) => sum + row.requests, 0);
  const refusals = rows.reduce((sum, row) => sum + row.refusals.length, 0);
  const outcomes = tally(subagents, (row) => row.outcome);
  outcomes.delete("completed");
  const several = trees.length > 1;
  const parts = [
    several ? `${counted(trees.length, "tree")} of up to ${duration(seconds)}` : duration(seconds),
    counted(subagents.length - resumes, "subagent"),
    resumes && counted(resumes, "resume"),
    ...[...outcomes].map(([outcome, count]) => `${number(count)} ${spoken(outcome)}`),
    monitors && counted(monitors, "monitor"),
    refusals && counted(refusals, "refusal"),
    requests && counted(requests, "request"),
    spending(usage),
  ];
  return parts.filter(Boolean).join(" · ");
}

function drawHeader(data, rows) {
  byId("totals").textContent = rows.length ? totals(data, rows) : "Nothing happened in this trace.";
  for (const note of data.notes) byId("notes").append(element("li", "", note));
  for (const tree of data.trees.length > MOST_UNFOLDED ? [] : data.trees) {
    const { outcome, error } = tree.rows[0];
    if (outcome === "completed" || outcome === "unfinished") continue;
    const who = data.trees.length > 1 ? `The root of ${tree.label}` : "The root";
    const what = outcome === "cancelled" ? "was cancelled" : spoken(outcome);
    byId("failures").append(element("li", "", `${who} ${what}${error ? `: ${error}` : ""}`));
  }
}

/** `choose` is called with the tree, if its line is clicked. */
function comparisonLine(tree, choose) {
  const [label, ...rest] = COLUMNS.map(([, value, words]) => words(value(tree), tree));
  const cells = [element("button", "", label), ...rest].map((cell) => element("td", "", cell));
  return Object.assign(element("tr", "", ...cells), { onclick: () => choose(tree) });
}

function drawComparison(trees, choose) {
  const [box, body, sorted] = [byId("trees"), element("tbody"), [...trees]];
  const listMore = () => {
    const more = sorted.slice(body.rows.length, body.rows.length + LINES_AT_ONCE);
    body.append(...more.map((tree) => comparisonLine(tree, choose)));
  };
  box.onscroll = () => {
    if (box.scrollTop + 2 * box.clientHeight >= box.scrollHeight) listMore();
  };
  const headings = COLUMNS.map(([words, value]) => {
    const heading = element("th", "", element("button", "", words));
    const isText = typeof value(trees[0]) === "string";
    const compare = isText ? inOrder : (a, b) => a - b;
    heading.onclick = () => {
      const rising = heading.ariaSort ? heading.ariaSort === "descending" : isText;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = rising ? "ascending" : "descending";
      sorted.sort((a, b) => compare(value(a), value(b)) * (rising ? 1 : -1));
      body.replaceChildren();
      listMore();
      box.scrollTop = 0;
    };
    return heading;
  });
  listMore();
  const head = element("thead", "", element("tr", "", ...headings));
  box.append(element("table", "", head, body));
  box.classList.toggle("many", trees.length > MOST_UNFOLDED);
  box.hidden = false;
}
