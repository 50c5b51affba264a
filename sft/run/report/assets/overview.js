const metricKeys = (runs) => [...new Set(runs.flatMap((run) => run.sheets.flatMap((sheet) => Object.keys(sheet.metrics))))];

function heading() {
  const facts = (run) => {
    const { model, score } = run.settings;
    const rows = run.sheets.find((sheet) => sheet.answered)?.answered;
    return [model, score && `scored by ${score}`, rows && `${count(rows)} evaluation rows`].filter(Boolean).join("  ·  ");
  };
  document.title = `${data.runs.map((run) => run.name).join(" vs ")} · sft report`;
  return html("header", {},
    html("h1", {}, several ? `${data.runs.length} runs compared` : data.runs[0].name),
    data.runs.map((run) => html("p", {}, several && [swatch(colour(run)), html("b", {}, run.name), "  ·  "], facts(run))));
}

function findings() {
  const verdicts = several ? data.verdicts : data.runs[0].verdicts;
  const unscored = data.runs.flatMap((run) => run.sheets).filter((sheet) => sheet.status !== "scored")
    .map((sheet) => ({ kind: "unknown", claim: `${sheet.label} has no score.`, evidence: sheet.error }));
  const signs = { better: "↑", worse: "↓", unclear: "≈", unknown: "?" };
  return html("div", { class: "verdicts" }, [...verdicts, ...unscored].map(({ kind, claim, evidence }) =>
    html("div", { class: `card verdict ${kind}` },
      html("span", { class: "sign", "aria-hidden": true }, signs[kind]),
      html("div", {}, html("h3", {}, claim), html("p", { class: "note" }, evidence)))));
}

function curves(valueOf, intervalAt = () => null) {
  return data.runs.map((run) => ({
    run,
    points: run.sheets.map((sheet) => ({ step: sheet.step, value: valueOf(sheet), interval: intervalAt(sheet) }))
      .filter((point) => point.value != null),
  }));
}

const metricCurves = (key) => curves((sheet) => metricOf(sheet, key), (sheet) => intervalOf(sheet, key));

function titleOf(key) {
  const meanings = new Set(data.runs.map((run) => (Object.hasOwn(run.meanings, key) ? run.meanings[key] : null)));
  const meaning = key === "loss" && data.runs[0].settings.eval_loss ? "Held-out loss" : meanings.size === 1 && [...meanings][0];
  return meaning ? [`${meaning} `, html("code", {}, key)] : key;
}

function gains(run) {
  const sheets = scored(run).filter((sheet) => sheet.rows.length);
  const bars = sheets.slice(1).map((after, n) => {
    const changes = changesBetween(sheets[n], after);
    const moved = (sign) => changes.filter((change) => sign * change.gain > 0).length;
    return { label: String(after.step), up: moved(1), down: moved(-1), choose: () => choose(sheets[n], after, true) };
  });
  const title = "Rows won and lost";
  return bars.some((bar) => bar.up || bar.down) &&
    card(title, "Against the evaluation before. Pick a bar to read them.", gainsChart(title, bars, 230));
}

function charts() {
  const [first] = data.runs;
  const main = metricCurves(first.metric);
  const hasBand = main.some((line) => line.points.some((point) => point.interval));
  // With several scorers, `final` repeats the first one's score.
  const repeats = (key) => data.runs.every((run) => run.sheets.every((s) => metricOf(s, key) === metricOf(s, first.metric)));
  const isAlias = (key) => key === first.metric || (first.settings.score?.includes(",") && repeats(key));
  const small = (title, series, options) => card(title, null, lineChart([title].flat()[0], series, options));
  const losses = data.runs.map((run) => ({ run, points: run.loss.map(([step, value]) => ({ step, value })) }));
  return [
    html("div", { class: "lead" },
      card(titleOf(first.metric), `${first.rule}${hasBand ? " The band is the 95% interval." : ""}`,
        lineChart(first.metric, main, { height: 230, marksBest: true })),
      !several && gains(first)),
    html("div", { class: "small" },
      metricKeys(data.runs).filter((key) => !isAlias(key))
        .map((key) => small(titleOf(key), metricCurves(key))),
      small("Training loss", losses, { dots: false }),
      small("Answers cut off", curves((sheet) => sheet.cutOff), { format: (share) => `${brief(100 * share)}%` }),
      small("Tokens in an answer", curves((sheet) => sheet.tokens))),
  ];
}

function time() {
  const total = (run) => Object.values(run.seconds).reduce((sum, seconds) => sum + seconds, 0);
  const longest = Math.max(...data.runs.map(total));
  return card("Where the time went", null, data.runs.map((run) => {
    const phases = Object.entries(run.seconds).map(([name, seconds], n) => ({ name, seconds, fill: `var(--phase-${n})` }))
      .filter((phase) => phase.seconds > 0);
    return [
      html("div", { class: "phases", style: `width: ${(100 * total(run)) / longest}%` },
        phases.map(({ name, seconds, fill }) => html("i", { title: name, style: `flex: ${seconds / total(run)}; background: ${fill}` }))),
      html("p", { class: "legend" }, several && html("b", {}, run.name),
        phases.map(({ name, seconds, fill }) => html("span", {}, swatch(fill), `${name} `, html("b", {}, duration(seconds))))),
    ];
  }));
}

function table(head, body) {
  return html("div", { class: "scroll" }, html("table", { class: "figures" },
    html("thead", {}, html("tr", {}, head.map((title) => html("th", {}, title)))),
    html("tbody", {}, body.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))))));
}

function appendix() {
  const keys = metricKeys(data.runs);
  const steps = data.runs.flatMap((run) => run.sheets).map((sheet) => [
    `${sheet.label}${sheet.step === sheet.run.best ? " (best)" : ""}`,
    ...keys.map((key) => [figure(metricOf(sheet, key)), html("small", {}, intervalOf(sheet, key)?.map(figure).join(" to "))]),
    percent(sheet.cutOff), sheet.tokens?.toFixed(1) ?? "–",
  ]);
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
  const settings = [...new Set(data.runs.flatMap((run) => Object.keys(run.settings)))].sort()
    .map((name) => [`--${name}`, ...data.runs.map((run) => text(run.settings[name]))])
    .filter(([, ...values]) => (several ? new Set(values).size > 1 : !["null", "false", "[]"].includes(values[0])));
  const drawer = (title, content, open) => html("details", { class: "card", open }, html("summary", {}, title), content);
  return [
    drawer("Every score, with its 95% interval", table(["", ...keys, "cut off", "tokens"], steps)),
    drawer(several ? "Settings that differ" : "Settings", table(["", ...data.runs.map((run) => run.name)], settings), several ? "" : null),
  ];
}
