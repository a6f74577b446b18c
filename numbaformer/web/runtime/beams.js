// Beam search for one request, as inference/beams.py has it.
//
// By default, a hypothesis that finishes narrows the beam by one. With `early_stopping` the beam stays full,
// as in transformers: a hypothesis that finishes is set aside, and the next best takes its place.

import { topK } from "./numbers.js";
import { logProbabilities } from "./processors.js";
import { Rows } from "./rows.js";

/** Returns the best hypothesis, {tokens, logProb}. */
export async function beamSearch(rows, request) {
  const { prompt, limit, rules } = request;
  const staysFull = rules.early_stopping !== null;
  // A full beam looks at enough continuations for all its rows to go on, however many of them end.
  let width = rules.beams * (staysFull ? Math.max(2, 1 + rules.ends.length) : 1);
  const finished = []; // the best first
  let alive = [{ tokens: [], logProb: 0 }];
  let logits = [await rows.prefill(prompt)];

  for (let length = 1; ; length++) {
    const candidates = alive.flatMap((beam, parent) => continuations(beam, parent, logits[parent], width, request));
    const best = candidates.sort((a, b) => b.logProb - a.logProb).slice(0, width);

    const hasEnded = ({ tokens }) => length === limit || rules.ends.includes(tokens.at(-1));
    for (const beam of best.slice(0, rules.beams).filter(hasEnded)) {
      finished.push({ ...beam, score: score(beam.logProb, length, rules) });
      if (!staysFull) width--;
    }
    finished.sort((a, b) => b.score - a.score);
    const toBeat = finished[staysFull ? rules.beams - 1 : 0]?.score ?? -Infinity;

    alive = goingOn(best.filter((beam) => !hasEnded(beam)), toBeat, length, request);
    if (!alive.length) return { tokens: finished[0]?.tokens ?? [], logProb: finished[0]?.logProb ?? 0 };
    if (request.slide(length)) {
      rows = new Rows(rows.decoder);
      rows.reorder(alive.map(() => 0));
      logits = await rows.feed(alive.map(({ tokens }) => [...prompt, ...tokens].slice(request.forgotten)));
    } else {
      rows.reorder(alive.map((beam) => beam.parent));
      logits = await rows.feed(alive.map(({ tokens }) => tokens.slice(-1)));
    }
  }
}

function continuations({ tokens, logProb }, parent, logits, count, request) {
  const logProbs = logProbabilities(logits, [...request.prompt, ...tokens], tokens.length, request);
  const allowed = topK(logProbs, count).filter((id) => logProbs[id] > -Infinity);
  return allowed.map((id) => ({ tokens: [...tokens, id], logProb: logProb + logProbs[id], parent }));
}

/** Those of the beams that could still matter. */
function goingOn(beams, toBeat, length, { limit, rules }) {
  const favoursLength = rules.length_penalty > 0;
  if (rules.early_stopping === null) {
    // A log-probability can only fall, so a beam's best score is at the length that is favoured.
    return beams.filter((beam) => score(beam.logProb, favoursLength ? limit : length + 1, rules) > toBeat);
  }
  if (!beams.length || (rules.early_stopping === "enough" && toBeat > -Infinity)) return [];
  // They all go on for as long as the first of them is promising.
  const looksAhead = rules.early_stopping === "never" && favoursLength;
  return score(beams[0].logProb, looksAhead ? limit : length, rules) > toBeat ? beams.slice(0, rules.beams) : [];
}

/** It ranks as logProb / length ** length_penalty does. Logarithms keep it from overflowing. */
function score(logProb, length, rules) {
  return rules.length_penalty * Math.log(length) - Math.log(Math.max(-logProb, Number.MIN_VALUE));
}
