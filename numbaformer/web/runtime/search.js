// Choosing a text's tokens: greedily, by sampling, or by beam search.

import { beamSearch } from "./beams.js";
import { argmax, sum, topK } from "./numbers.js";
import { logProbabilities } from "./processors.js";

const DEPTH = 20; // a token whose weight is below the likeliest's by e to this power is never drawn

/** One prompt to continue, with what becomes of it. For a translator, the prompt is the start token. */
export class Request {
  tokens = []; // the new ones, with any end token
  logProb = 0;
  forgotten = 0; // first tokens, which have slid out of the context

  constructor(prompt, limit, rules, context = Infinity) {
    Object.assign(this, { prompt, limit, rules, context });
  }

  /** If `count` new tokens outgrow a language model's context, keeps its newer half, and says so. */
  slide(count) {
    const length = this.prompt.length + count;
    if (length - this.forgotten <= this.context) return false;
    this.forgotten = length - Math.max(1, Math.floor(this.context / 2));
    return true;
  }

  get hasEnded() {
    return this.rules.ends.includes(this.tokens.at(-1));
  }

  /** Whether the limit ended it. Some checkpoints force the end token there. */
  get wasCut() {
    return this.tokens.length === this.limit && (!this.hasEnded || this.rules.forced_last !== null);
  }
}

/** Yields the request's answer, a token at a time and without its end token. */
export async function* search(rows, request) {
  const { prompt, limit, rules } = request;
  if (rules.beams > 1) {
    Object.assign(request, await beamSearch(rows, request));
    return yield* request.hasEnded ? request.tokens.slice(0, -1) : request.tokens;
  }
  const text = [...prompt];
  let logits = await rows.prefill(prompt);
  while (true) {
    const logProbs = logProbabilities(logits, text, request.tokens.length, request);
    const token = rules.temperature ? sample(logProbs, rules) : argmax(logProbs);
    text.push(token);
    request.tokens.push(token);
    request.logProb += logProbs[token];
    if (request.hasEnded) return;
    yield token;
    if (request.tokens.length === limit) return;
    if (request.slide(request.tokens.length)) logits = await rows.prefill(text.slice(request.forgotten));
    else [logits] = await rows.feed([[token]]);
  }
}

/** Of the `top_k` likeliest, keeps the fewest that reach `top_p`, and of those the ones within `min_p` of the first. */
export function sample(logProbs, { temperature, top_k, top_p, min_p }) {
  const ids = top_k ? topK(logProbs, top_k) : likeliest(logProbs, DEPTH * temperature);
  const weights = ids.map((id) => Math.exp((logProbs[id] - logProbs[ids[0]]) / temperature));
  const nucleus = top_p * sum(weights);
  let [count, mass] = [0, 0];
  while (count < ids.length && mass < nucleus && weights[count] >= min_p) mass += weights[count++];

  let [place, left] = [0, Math.random() * mass];
  while (place < count - 1 && (left -= weights[place]) >= 0) place++;
  return ids[place];
}

function likeliest(logProbs, depth) {
  const [ids, floor] = [[], logProbs[argmax(logProbs)] - depth];
  for (let id = 0; id < logProbs.length; id++) if (logProbs[id] >= floor) ids.push(id);
  return ids.sort((a, b) => logProbs[b] - logProbs[a]);
}
