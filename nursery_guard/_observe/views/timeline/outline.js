// Which rows are listed, and in what order, given the folds, the filter and the sorting.
//
// A row shows ALL its children, NONE, or only those that lead to MATCHES. What is opened or closed
// under a filter is kept apart from the folds, which are as they were once the filter is cleared.

const [ALL, MATCHES, NONE] = ["all", "matches", "none"];
const NOTHING_HIDDEN = { rows: 0, failures: 0, refusals: 0 };

const hasFailed = (row) => row.outcome === "failed" || row.outcome === "timed_out";

// The filter takes these as what happened to a row, and does not look for them in its messages.
const MARKS_OF_A_ROW = {
  failed: hasFailed,
  refused: (row) => row.refusals.length > 0,
  queued: (row) => wasHeldUp(row, "queued"),
  throttled: (row) => wasHeldUp(row, "throttled"),
};
const BRIEF = 0.01; // in seconds: every run is queued for a moment, until its task begins

function wasHeldUp(row, as) {
  return row.spans.some(([start, end, activity, reason]) => {
    return activity === as && end > start && (reason || end - start >= BRIEF);
  });
}

class Outline {
  filtering = false;
  wanted = "";
  byCost = false;

  /** `rows` has each row before its descendants. */
  constructor(rows, messages) {
    this.rows = rows;
    this.messages = messages.map((message) => message.toLowerCase());
    this.inDollars = rows.some((row) => dollarRank(row.subtree) > 0);
    this.#link();
    this.roots = rows.filter((row) => !row.parent);
    this.#list();
  }

  #link() {
    const ancestors = [];
    for (const row of this.rows) {
      ancestors.length = row.level - 1;
      row.parent = ancestors.at(-1);
      row.parent?.children.push(row);
      row.children = [];
      row.folded = false;
      row.holds = { rows: 1, failures: Number(hasFailed(row)), refusals: row.refusals.length };
      const names = [row.name, row.agent, row.id, row.task, row.model, spoken(row.outcome)];
      row.names = names.join("\n").toLowerCase();
      row.texts = [row.error, ...row.transcript.map(([, text]) => text)].join("\n").toLowerCase();
      ancestors.push(row);
    }
    for (const row of this.rows.toReversed()) {
      if (row.parent) addCounts(row.parent.holds, row.holds);
    }
  }

  /** All the runs of one subagent sort together, by their sum. */
  cost(row) {
    const usage = row.allRuns ?? row.subtree;
    return this.inDollars ? dollarRank(usage) : (usage.tokens ?? 0);
  }

  costWords({ usd, tokens, unpriced }) {
    if (!this.inDollars) return tokens ? number(tokens) : "";
    if (!usd) return unpriced ? "unknown" : "";
    return (unpriced ? "≥ " : "") + dollars(usd);
  }

  /** Whether the filter's text is in a refusal's name, gate or message. */
  finds({ name, gate, message }) {
    const words = `refused ${name}\nrefusal by ${gate}`.toLowerCase();
    return words.includes(this.wanted) || this.messages[message].includes(this.wanted);
  }

  #matches(row) {
    if (row.names.includes(this.wanted)) return true;
    if (Object.hasOwn(MARKS_OF_A_ROW, this.wanted)) return MARKS_OF_A_ROW[this.wanted](row);
    return (
      row.texts.includes(this.wanted) ||
      row.refusals.some((refusal) => this.finds(refusal)) ||
      row.incidents.some(([, message]) => this.messages[message].includes(this.wanted))
    );
  }

  /** Keep the rows that match, and their ancestors. No match is hidden by a fold. */
  filter(text, criticalOnly) {
    this.wanted = text.trim().toLowerCase();
    this.filtering = this.wanted !== "" || criticalOnly;
    for (const row of this.rows) {
      row.matches = this.filtering && (row.critical || !criticalOnly) && this.#matches(row);
      row.leadsToMatch = false;
      row.showsWhileFiltering = null;
    }
    for (const row of this.rows.toReversed()) {
      if (row.parent && isFound(row)) row.parent.leadsToMatch = true;
    }
    this.#list();
  }

  /** Put the dearest first among each row's children, or else the earliest. */
  sort(byCost) {
    this.byCost = byCost;
    this.#list();
  }

  #shows(row) {
    if (!this.filtering) return row.folded ? NONE : ALL;
    return row.showsWhileFiltering ?? (row.leadsToMatch ? MATCHES : NONE);
  }

  /** A row that is listed only for the matches below it opens no further than to those. */
  #widest(row) {
    return this.filtering && row.leadsToMatch && !row.matches ? MATCHES : ALL;
  }

  isExpanded(row) {
    const shows = this.#shows(row);
    return shows === this.#widest(row) || (shows === MATCHES && row.children.every(isFound));
  }

  /** The rows, failures and refusals under those of its children that are not listed. */
  hiddenBelow(row) {
    const hidden = { ...NOTHING_HIDDEN };
    for (const child of row.children) {
      if (!child.listed) addCounts(hidden, child.holds);
    }
    return hidden;
  }

  #setFolded(row, folded) {
    if (this.filtering) row.showsWhileFiltering = folded ? NONE : this.#widest(row);
    else row.folded = folded;
  }

  toggle(row) {
    this.#setFolded(row, this.isExpanded(row));
    this.#list();
  }

  /** Folding all leaves a lone root open, since its one line would say nothing. */
  foldAll(folded) {
    for (const row of this.rows) this.#setFolded(row, folded);
    if (this.roots.length === 1) this.#setFolded(this.roots[0], false);
    this.#list();
  }

  reveal(row) {
    for (let above = row.parent; above; above = above.parent) this.#setFolded(above, false);
    this.#list();
  }

  #list() {
    for (const row of this.rows) row.listed = false;
    this.listed = [];
    this.#add(this.roots, this.filtering ? MATCHES : ALL);
  }

  #add(siblings, shows) {
    if (shows === NONE) return;
    const shown = siblings.filter((row) => shows === ALL || isFound(row));
    if (this.byCost) shown.sort((a, b) => this.cost(b) - this.cost(a));
    for (const row of shown) {
      row.listed = true;
      this.listed.push(row);
      this.#add(row.children, this.#shows(row));
    }
  }
}

function isFound(row) {
  return row.matches || row.leadsToMatch;
}

function addCounts(total, more) {
  for (const key in total) total[key] += more[key];
}
