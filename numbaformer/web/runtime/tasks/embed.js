// Sentence embeddings, and documents in the order of their similarity to a query.

import { sum } from "../numbers.js";
import { Task, withNotices } from "../task.js";
import { lengthOf, strip } from "../text.js";

const dot = (a, b) => sum(a.map((x, i) => x * b[i]));
const norm = (vector) => Math.max(1e-12, Math.sqrt(dot(vector, vector)));

const SIMILARITIES = {
  cosine: (a, b) => dot(a, b) / (norm(a) * norm(b)),
  dot,
  euclidean: (a, b) => -Math.sqrt(sum(a.map((x, i) => (x - b[i]) ** 2))),
  manhattan: (a, b) => -sum(a.map((x, i) => Math.abs(x - b[i]))),
};

export default class Embed extends Task {
  latestDocuments = new Map(); // a visitor mostly tries several queries on the same ones

  async predict(examples) {
    const found = await this.embed(examples.flatMap((texts) => this.checked(texts)), this.prompts.plain);
    return found.map(({ vector, codes }) => withNotices({ prediction: vector }, codes));
  }

  /** What befell the query is a notice on every document's score. */
  async rank(query, documents) {
    const [asked] = await this.embed([this.checkedText(query)], this.prompts.query);
    const known = this.latestDocuments;
    const unseen = [...new Set(documents)].filter((text) => !known.has(this.checkedText(text)));
    for (const [i, found] of (await this.embed(unseen, this.prompts.document)).entries()) known.set(unseen[i], found);
    this.latestDocuments = new Map(documents.map((text) => [text, known.get(text)]));

    return documents.map((text) => {
      const { vector, codes } = known.get(text);
      const either = Object.keys(codes).map((code) => [code, codes[code] || asked.codes[code]]);
      return withNotices({ score: SIMILARITIES[this.similarity](asked.vector, vector) }, Object.fromEntries(either));
    });
  }

  embed(texts, { prefix, unpooled }) {
    const wholes = texts.map((text) => strip(prefix + text));
    const encoded = wholes.map((whole) => this.tokenizer.encode(this.keptText(whole)));
    const room = this.room();
    const sequences = encoded.map((ids) => this.tokenizer.addSpecialTokens(this.kept(ids, room)));
    return this.graphs.model.read(sequences, (outputs, i) => ({
      vector: this.pool(outputs.last_hidden_state.slice(unpooled)),
      codes: {
        unknown_text: this.isUnknown(this.keptText(texts[i]), sequences[i].ids),
        truncated: encoded[i].length > room || lengthOf(wholes[i]) > this.mostCharacters,
      },
    }));
  }

  kept(items, size) {
    return this.truncationSide === "left" ? items.slice(-size) : items.slice(0, size);
  }

  keptText(text) {
    return text.length > this.mostCharacters ? this.kept([...text], this.mostCharacters).join("") : text;
  }

  pool(tokens) {
    const rows = { mean: tokens, first: tokens.slice(0, 1), last: tokens.slice(-1) }[this.pooling];
    const vector = Array(this.graphs.model.outputWidth).fill(0);
    for (const row of rows) for (let i = 0; i < row.length; i++) vector[i] += row[i] / rows.length;
    const length = this.normalise ? norm(vector) : 1;
    return vector.slice(0, this.features ?? undefined).map((x) => x / length);
  }
}
