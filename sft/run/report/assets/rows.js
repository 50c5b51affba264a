const PAGE = 20;

let view = null;
const parts = {
  section: html("section", { id: "rows", class: "card" }),
  before: picker("From", (before) => change({ before })),
  after: picker("To", (after) => change({ after })),
  set: html("select", { "aria-label": "Set", autocomplete: "off", onchange: (event) => change({ set: event.target.value }) },
    html("option", { value: "" }, "All sets"), sets.map((set) => html("option", { value: set }, set))),
  search: html("input", {
    type: "search",
    placeholder: "Search prompts and answers",
    "aria-label": "Search",
    autocomplete: "off",
    // A search is one entry in the history, however many keys it takes.
    oninput: ({ target: { value } }) => change({ query: value }, Boolean(view.query && value)),
  }),
  chips: html("div", { class: "chips" }),
  list: html("div", { class: "list" }),
  range: html("span", { role: "status" }),
  previous: pageButton("Previous", -1),
  next: pageButton("Next", 1),
  pager: html("footer", {}),
};

function picker(label, picked) {
  const note = (evaluation) => (evaluation.step === evaluation.run.best ? " (best)" : evaluation.step ? "" : " (before training)");
  return html("select", { "aria-label": label, autocomplete: "off", onchange: (event) => picked(answered[event.target.selectedIndex]) },
    answered.map((evaluation) => html("option", {}, evaluation.label + note(evaluation))));
}

// It is never `disabled`, which would lose the focus on the last page. The pager sticks to the foot of the window.
function pageButton(label, by) {
  const onclick = ({ currentTarget }) => {
    if (currentTarget.getAttribute("aria-disabled") === "true") return;
    change({ page: view.page + by });
    parts.list.scrollIntoView();
  };
  return html("button", { onclick }, label);
}

function showMoved(before, after) {
  change({ before, after, filter: filterNamed("Moved"), query: "", set: "" });
  parts.section.scrollIntoView();
  parts.chips.querySelector('[aria-pressed="true"]').focus({ preventScroll: true });
}

function change(changes, replace = false) {
  writeView({ ...view, page: 0, ...changes }, replace);
  showView();
}

// The controls and the rows are both set here, from the address, so they cannot disagree.
function showView() {
  view = readView();
  parts.before.selectedIndex = answered.indexOf(view.before);
  parts.after.selectedIndex = answered.indexOf(view.after);
  parts.set.value = view.set;
  if (parts.search.value !== view.query) parts.search.value = view.query;
  const found = matchingRows(view);
  showChips(found);
  showPage(found.filter(view.filter.keeps));
}

function showChips(found) {
  const { before, after, filter } = view;
  const hadFocus = parts.chips.contains(document.activeElement);
  show(parts.chips, FILTERS.filter((option) => option.measured(before, after)).map((option) => {
    const number = found.filter(option.keeps).length;
    return (number > 0 || option.always?.(before, after) || option === filter) && html("button",
      { class: option.tone, title: option.hint, "aria-pressed": option === filter, onclick: () => change({ filter: option }) },
      `${option.name} `, html("b", {}, formatCount(number)));
  }));
  if (hadFocus) parts.chips.querySelector('[aria-pressed="true"]').focus({ preventScroll: true });
}

function showPage(entries) {
  const { before, after } = view;
  const patterns = searchPatterns(view.query);
  view.page = Math.min(view.page, Math.max(0, Math.ceil(entries.length / PAGE) - 1));
  const start = view.page * PAGE;
  const end = Math.min(start + PAGE, entries.length);
  parts.range.textContent = `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(entries.length)}`;
  parts.previous.setAttribute("aria-disabled", start === 0);
  parts.next.setAttribute("aria-disabled", end === entries.length);
  parts.pager.hidden = !entries.length;
  parts.pager.classList.toggle("sticky", entries.length > PAGE);
  const unshared = after.rows.filter((row) => !rowIndices(before).has(row)).length;
  if (!entries.length) {
    return show(parts.list, html("p", { class: "empty" }, unshared < after.rows.length ? "No row matches." : "These two share no rows."));
  }
  show(parts.list,
    unshared > 0 && html("p", { class: "note" }, `Left out: ${plural(unshared, "row")} that only ${after.label} answered.`),
    data.contexts.length === 1 && data.contexts[0] && folded("Every prompt starts with these turns", data.contexts[0], patterns),
    html("div", { class: "row head" }, ["Prompt and reference", before.label, after.label].map((title) => html("div", {}, title))),
    entries.slice(start, end).map((entry) => rowOf(entry, patterns)));
}

function answerOf(evaluation, index, spans, patterns, tone) {
  const score = evaluation.scores[index];
  const level = !isUnitScale(evaluation) || score == null ? "" : score === 1 ? "up" : score === 0 ? "down" : "part";
  const samples = evaluation.samples[index] > 1 && `over ${evaluation.samples[index]} samples; the first is shown`;
  return html("div", { class: "answer" },
    html("div", { class: "tags" },
      html("span", { class: "label" }, evaluation.label),
      score != null && html("span", { class: `tag ${level}` }, formatShort(score)),
      evaluation.cut[index] > 0 && html("span", { class: "tag part" }, "cut off"), samples),
    evaluation.reasoning[index] && folded("Reasoning", evaluation.reasoning[index], patterns),
    // Plain text is not answered.
    evaluation.samples[index] > 0 && clipped(html("pre", {}, marked(spans, patterns, tone))));
}

function everyStep(row, patterns) {
  const list = html("div", { class: "history" });
  const ontoggle = () => show(list, answered.filter((evaluation) => rowIndices(evaluation).has(row)).map((evaluation) => {
    const index = rowIndices(evaluation).get(row);
    return answerOf(evaluation, index, plain(evaluation.answers[index]), patterns);
  }));
  return html("details", { class: "wide", ontoggle }, html("summary", {}, "At every step"), list);
}

function earlierTurns(from, to, patterns) {
  const [old, now] = [view.before.contexts[from], view.after.contexts[to]].map((number) => data.contexts[number]);
  if (old === now) return now && folded("Earlier turns", now, patterns);
  return html("div", {}, old && folded(`Earlier turns in ${view.before.run.name}`, old, patterns),
    now && folded(`Earlier turns in ${view.after.run.name}`, now, patterns));
}

function rowOf({ row, from, to, gain, kind }, patterns) {
  const [id, set, prompt, reference] = data.rows[row];
  const [old, now] = wordDiff(view.before.answers[from], view.after.answers[to]);
  const tone = (sign) => (sign > 0 ? "up" : sign < 0 ? "down" : "part");
  return html("article", { class: "row" },
    html("div", {},
      html("div", { class: "tags" }, gain !== 0 && html("span", { class: `tag solid ${tone(gain)}` }, kind),
        sets.length > 1 && html("span", { class: "tag" }, set), html("span", {}, marked(plain(id), patterns))),
      data.contexts.length > 1 && earlierTurns(from, to, patterns),
      clipped(html("p", { class: "prompt" }, marked(plain(prompt), patterns)), "start"),
      clipped(html("pre", { class: "reference", title: "The reference" }, marked(plain(reference), patterns)))),
    answerOf(view.before, from, old, patterns, tone(-gain)), answerOf(view.after, to, now, patterns, tone(gain)),
    everyStep(row, patterns));
}

function rows() {
  if (!answered.length) return null;
  const leftOut = allEvaluations.filter((evaluation) => evaluation.answered).length - answered.length;
  show(parts.pager, parts.range, parts.previous, parts.next);
  show(parts.section,
    html("div", { class: "controls" },
      html("h2", {}, "What changed"), parts.before, "→", parts.after, sets.length > 1 && parts.set, parts.search),
    parts.chips, html("div", {}, parts.list, parts.pager),
    leftOut > 0 && html("p", { class: "note" }, `To keep this file small, the answers of ${plural(leftOut, "earlier evaluation")} are only in eval_steps/.`));
  showView();
  addEventListener("popstate", showView);
  return parts.section;
}
