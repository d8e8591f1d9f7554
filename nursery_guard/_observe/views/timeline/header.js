// What is above the timeline: the totals, the warnings, and the table that compares trees.

const MOST_UNFOLDED = 10; // with more trees, the table gets half the page and each tree one row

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

/** `choose` is called with the tree whose line is clicked. */
function drawComparison(trees, choose) {
  const lines = trees.map((tree) => {
    const [label, ...rest] = COLUMNS.map(([, value, words]) => words(value(tree), tree));
    const cells = [element("button", "", label), ...rest].map((cell) => element("td", "", cell));
    return Object.assign(element("tr", "", ...cells), { tree, onclick: () => choose(tree) });
  });
  const body = element("tbody");
  const list = () => lines.forEach((line) => body.append(line));
  const headings = COLUMNS.map(([words, value]) => {
    const heading = element("th", "", element("button", "", words));
    const isText = typeof value(trees[0]) === "string";
    const compare = isText ? inOrder : (a, b) => a - b;
    heading.onclick = () => {
      const rising = heading.ariaSort ? heading.ariaSort === "descending" : isText;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = rising ? "ascending" : "descending";
      lines.sort((a, b) => compare(value(a.tree), value(b.tree)) * (rising ? 1 : -1));
      list();
      byId("trees").scrollTop = 0;
    };
    return heading;
  });
  list();
  const head = element("thead", "", element("tr", "", ...headings));
  byId("trees").append(element("table", "", head, body));
  byId("trees").classList.toggle("many", trees.length > MOST_UNFOLDED);
  byId("trees").hidden = false;
}
