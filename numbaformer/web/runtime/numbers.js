// The little arithmetic that follows a model's pass, over rows of floats.

import { Refusal } from "./refusal.js";

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const mean = (values) => sum(values) / Math.max(1, values.length);
export const largest = (values) => values[argmax(values)];
export const sigmoid = (logit) => 1 / (1 + Math.exp(-logit));

/** The first, on a tie. */
export function argmax(values) {
  let best = 0;
  for (let i = 1; i < values.length; i++) if (values[i] > values[best]) best = i;
  return best;
}

/** The indices of the `count` highest values, best first and the lower index on a tie. */
export function topK(values, count) {
  const best = [];
  for (let i = 0; i < values.length; i++) {
    if (best.length === count && values[i] <= values[best[count - 1]]) continue;
    let place = best.length;
    while (place > 0 && values[i] > values[best[place - 1]]) place--;
    best.splice(place, 0, i);
    if (best.length > count) best.pop();
  }
  return best;
}

export function logSoftmax(logits) {
  const highest = largest(logits);
  let total = 0;
  for (let i = 0; i < logits.length; i++) total += Math.exp(logits[i] - highest);
  const shift = highest + Math.log(total);
  const logProbs = new Float64Array(logits.length);
  for (let i = 0; i < logits.length; i++) logProbs[i] = logits[i] - shift;
  return logProbs;
}

export const softmax = (logits) => logSoftmax(logits).map(Math.exp);

/** One number for each column of these rows. */
export function byColumn(rows, reduce) {
  return Array.from(rows[0], (_, column) => reduce(rows.map((row) => row[column])));
}

export function finite(values) {
  for (let i = 0; i < values.length; i++) {
    if (!Number.isFinite(values[i])) {
      throw new Refusal("fault", "The model's scores are not numbers: its weights are damaged or have diverged.");
    }
  }
  return values;
}
