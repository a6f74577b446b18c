// A number for a text or a pair, by which a reranker puts documents in order.

import { largest, mean, sigmoid } from "../numbers.js";
import { SequenceTask } from "../sequence.js";
import { strip } from "../text.js";

export default class Score extends SequenceTask {
  /** A document answers a query as well as its best window does. A single text gets the mean. */
  decide(windows, isPair) {
    const logits = windows.map((outputs) => outputs.logits[0]);
    const logit = isPair ? largest(logits) : mean(logits);
    return { prediction: (this.isProbability ? sigmoid(logit) : logit) + this.offset };
  }

  blank() {
    return { prediction: null };
  }

  async rank(query, documents) {
    const results = await this.predictRows(documents.map((text) => this.checked([query, text]).map(strip)));
    return results.map(({ prediction, ...notices }) => {
      return { score: this.isProbability ? Math.min(Math.max(prediction, 0), 1) : sigmoid(prediction), ...notices };
    });
  }
}
