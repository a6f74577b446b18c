// A text's label, or with `multiLabel` any number of them.

import { argmax, byColumn, largest, mean, sigmoid, softmax } from "../numbers.js";
import { SequenceTask } from "../sequence.js";

export default class Classify extends SequenceTask {
  decide(windows, isPair) {
    const logits = windows.map((outputs) => outputs.logits);
    const result = this.multiLabel ? this.several(logits) : this.one(logits, isPair);
    if (windows[0].in_scope) result.in_scope = mean(windows.map((outputs) => outputs.in_scope[0]));
    return result;
  }

  /** The windows' mean probabilities. Some labels of a pair need only one window to prove them. */
  one(logits, isPair) {
    const proofs = (isPair ? this.evidence : []).map((label) => logits.filter((row) => argmax(row) === label));
    const counted = proofs.find((rows) => rows.length) ?? logits;
    const probabilities = byColumn(counted.map(softmax), mean);
    const best = argmax(probabilities);
    return { prediction: this.labels[best], confidence: probabilities[best], probabilities: this.named(probabilities) };
  }

  /** A text has each label that any of its windows has. The confidence is that the whole list is right. */
  several(logits) {
    const highest = byColumn(logits, largest);
    const probabilities = highest.map(sigmoid);
    return {
      prediction: this.labels.filter((_, i) => highest[i] > 0),
      confidence: probabilities.reduce((product, p) => product * Math.max(p, 1 - p), 1),
      probabilities: this.named(probabilities),
    };
  }

  named(probabilities) {
    return Object.fromEntries(this.labels.map((label, i) => [label, probabilities[i]]));
  }

  blank() {
    return { prediction: this.multiLabel ? [] : "", confidence: 0, probabilities: {} };
  }
}
