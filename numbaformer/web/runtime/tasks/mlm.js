// The likeliest tokens for each [MASK] of a text.

import { softmax, topK } from "../numbers.js";
import { Refusal } from "../refusal.js";
import { Task, withNotices } from "../task.js";
import { strip } from "../text.js";

const MASK = /\[MASK\]|<mask>/;
const CANDIDATES = 5;

export default class FillMasks extends Task {
  async predictOne(text) {
    const pieces = this.checkedText(text, this.mostCharacters).split(MASK);
    if (pieces.length === 1) throw new Refusal("refused", "There is no [MASK] to fill in the text.");
    const sequence = this.tokenizer.addSpecialTokens(this.encode(pieces));
    if (sequence.ids.length > this.maxLength) throw this.tooLong(sequence.ids.length);

    const [{ logits }] = await this.graphs.model.read([sequence]);
    const masks = logits.filter((_, i) => sequence.ids[i] === this.maskId).map((row) => this.candidates(row));
    const result = {
      prediction: pieces[0] + masks.map(([best], i) => best.token + pieces[i + 1]).join(""),
      confidence: Math.min(...masks.map(([best]) => best.probability)),
      masks,
    };
    return withNotices(result, { unknown_text: this.isUnknown(pieces.join(" "), sequence.ids) });
  }

  /** A word's token includes the space before it, and so does a mask. */
  encode(pieces) {
    const trimmed = (piece) => (this.keepsSpaces ? piece : piece.replace(/(?<! ) +$/, ""));
    const masked = pieces.slice(0, -1).flatMap((piece) => [...this.tokenizer.encode(trimmed(piece)), this.maskId]);
    return [...masked, ...this.tokenizer.encode(pieces.at(-1))];
  }

  candidates(logits) {
    const probabilities = softmax(logits).subarray(0, this.vocabSize);
    for (const id of Object.values(this.tokenizer.specialTokens)) probabilities[id] = 0;
    return topK(probabilities, CANDIDATES).map((id) => {
      const text = this.tokenizer.decode([id]);
      return { token: strip(text).replace(/^##/, "") || text, probability: probabilities[id] };
    });
  }
}
