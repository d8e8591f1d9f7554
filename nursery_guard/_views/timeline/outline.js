// Which rows are listed, given the folds and the filter.

class Outline {
  /** `rows` has each row before its descendants. */
  constructor(rows) {
    this.rows = rows;
    const ancestors = [];
    for (const row of rows) {
      ancestors.length = row.level - 1;
      row.parent = ancestors.at(-1);
      row.words = [row.name, row.id, row.model, spoken(row.outcome)].join("\n").toLowerCase();
      ancestors.push(row);
    }
    this.filter("", false);
  }

  /** Keep the rows that match, and their ancestors. It unfolds all, so that no match is hidden. */
  filter(text, criticalOnly) {
    const wanted = text.trim().toLowerCase();
    for (const row of this.rows) {
      row.matches = row.words.includes(wanted) && (row.critical || !criticalOnly);
      row.below = 0;
    }
    for (const row of this.rows.toReversed()) {
      if (row.parent && (row.matches || row.below)) row.parent.below += row.below + 1;
    }
    this.foldAll(false);
  }

  /** Folding all leaves a lone root open, since its one line would say nothing. */
  foldAll(folded) {
    for (const row of this.rows) row.folded = folded && row.below > 0;
    if (this.rows.filter((row) => !row.parent).length === 1) this.rows[0].folded = false;
    this.#list();
  }

  fold(row, folded) {
    row.folded = folded && row.below > 0;
    this.#list();
  }

  #list() {
    for (const row of this.rows) {
      const open = !row.parent || (row.parent.listed && !row.parent.folded);
      row.listed = open && (row.matches || row.below > 0);
    }
    this.listed = this.rows.filter((row) => row.listed);
  }
}
