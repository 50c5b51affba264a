function placesOf(sheet) {
  return (sheet.places ??= new Map(sheet.rows.map((row, place) => [row, place])));
}

// Only scores from 0 to 1, where more is better, have full marks for a row to gain or lose.
const hasFullMarks = (sheet) =>
  (sheet.hasFullMarks ??= !sheet.run.lowerIsBetter && sheet.scores.every((score) => score >= 0 && score <= 1));

// One entry for each row that both evaluations answered.
function changesBetween(before, after) {
  const places = placesOf(before);
  const comparable = before.run.scoring === after.run.scoring;
  const marks = hasFullMarks(before) && hasFullMarks(after);
  return after.rows.flatMap((row, to) => {
    const from = places.get(row);
    if (from === undefined) return [];
    const [old, now] = [before.scores[from], after.scores[to]];
    const gain = !comparable || old == null || now == null ? 0 : (now - old) * (after.run.lowerIsBetter ? -1 : 1);
    let kind = "same";
    if (gain > 0) kind = marks && now === 1 ? "fixed" : "better";
    else if (gain < 0) kind = marks && old === 1 ? "broken" : "worse";
    return [{
      row, from, to, gain, kind,
      wrong: comparable && marks && old != null && old === now && now < 1,
      changed: before.digests[from] !== after.digests[to],
      cut: after.cut[to] > 0,
    }];
  });
}

// Both texts as runs of {text, differs}. Texts that share little, or are long, are left whole.
function differences(first, second) {
  const [a, b] = [first, second].map((text) => text.match(/[\p{L}\p{M}\p{N}_]+|[^]/gu) ?? []);
  const whole = [first, second].map((text) => [{ text, differs: false }]);
  if (first === second || a.length * b.length > 250000) return whole;
  const shared = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      shared[i][j] = a[i] === b[j] ? shared[i + 1][j + 1] + 1 : Math.max(shared[i + 1][j], shared[i][j + 1]);
    }
  }
  const runs = [[], []];
  const add = (side, text, differs) =>
    runs[side].at(-1)?.differs === differs ? (runs[side].at(-1).text += text) : runs[side].push({ text, differs });
  let [i, j, kept] = [0, 0, 0];
  while (i < a.length || j < b.length) {
    if (a[i] === b[j]) {
      kept += a[i].length;
      add(0, a[i++], false);
      add(1, b[j++], false);
    } else if (j === b.length || (i < a.length && shared[i + 1][j] >= shared[i][j + 1])) add(0, a[i++], true);
    else add(1, b[j++], true);
  }
  return 2 * kept < 0.4 * (first.length + second.length) ? whole : runs;
}
