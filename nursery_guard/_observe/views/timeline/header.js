// What is said above the timeline.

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
