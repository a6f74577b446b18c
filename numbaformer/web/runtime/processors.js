// The logits processors of inference/processors.py. `rules` has a checkpoint's settings, by their names there.

import { logSoftmax, sum } from "./numbers.js";

/** The log-probability of each token after `text`, of which the last `count` are new. It changes `logits`. */
export function logProbabilities(logits, text, count, { limit, rules }) {
  // As in transformers, beam search's penalty applies to log-probabilities.
  const scores = rules.beams > 1 ? logSoftmax(logits) : logits;
  penaliseRepetition(scores, text, rules.repetition_penalty);
  const logProbs = rules.beams > 1 ? scores : logSoftmax(scores);

  const banned = [...new Set(bannedTokens(text, count, rules))];
  if (rules.renormalise) {
    const kept = Math.log1p(-Math.min(sum(banned.map((id) => Math.exp(logProbs[id]))), 1 - 1e-7));
    for (let id = 0; id < logProbs.length; id++) logProbs[id] -= kept;
  }
  for (const id of banned) logProbs[id] = -Infinity;
  if (count < rules.min_new_tokens) for (const id of rules.ends) logProbs[id] = -Infinity;

  const forced = (count + 1 === limit ? rules.forced_last : null) ?? (text.length === 1 ? rules.forced_first : null);
  if (forced !== null) logProbs.fill(-Infinity)[forced] = 0;
  return logProbs;
}

function penaliseRepetition(scores, text, penalty) {
  if (penalty === 1) return;
  for (const id of new Set(text)) scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
}

function* bannedTokens(text, count, { banned, banned_first, no_repeat_ngram_size: size }) {
  const follows = (ids) => ids.every((id, i) => id === text[text.length - ids.length + i]);
  for (const ids of banned) if (follows(ids.slice(0, -1))) yield ids.at(-1);
  if (count === 0) yield* banned_first;
  for (let start = 0; size && start + size <= text.length; start++) {
    if (follows(text.slice(start, start + size - 1))) yield text[start + size - 1];
  }
}
