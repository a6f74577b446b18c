// The span of a passage that answers a question.

import { argmax, softmax } from "../numbers.js";
import { offsetsOf } from "../offsets.js";
import { Refusal } from "../refusal.js";
import { Task, withNotices } from "../task.js";
import { composed, strip } from "../text.js";

export default class Answer extends Task {
  async predictOne(question, passage) {
    if (!strip(question) && strip(passage)) throw new Refusal("refused", "There is a passage but no question.");
    const asked = this.tokenizer.encode(strip(question));
    const ids = strip(question) ? this.tokenizer.encode(composed(passage)) : [];
    const longest = Math.floor(this.room(2) / 2);

    const windows = this.slide(asked.slice(0, longest), ids);
    const read = await this.graphs.model.read(windows, ({ logits }, i) => this.spansOf(windows[i], logits));
    const { confidence, first, last } = this.best(read);
    const offsets = first === undefined ? null : offsetsOf(this.tokenizer, passage);
    const [start, end] = offsets ? [offsets[first].start, offsets[last].end] : [0, 0];

    const result = { prediction: [...passage].slice(start, end).join(""), confidence, start, end };
    const isUnknown = this.isUnknown(question, asked) || this.isUnknown(passage, ids);
    return withNotices(result, { unknown_text: isUnknown, truncated: asked.length > longest });
  }

  slide(question, passage) {
    const size = this.room(2) - question.length;
    const step = size - Math.min(this.overlap, Math.floor(size / 2));
    const windows = [];
    for (let start = 0; start < passage.length; start += step) {
      const part = passage.slice(start, start + size);
      windows.push({ ...this.tokenizer.addSpecialTokens(question, part), start, count: part.length });
      if (start + size >= passage.length) break;
    }
    return windows;
  }

  /** A window's best span, and its score for no answer, at which its first token stands. */
  spansOf(window, logits) {
    const rows = [logits[0], ...logits.slice(window.starts[1], window.starts[1] + window.count)];
    const [starts, ends] = [0, 1].map((column) => rows.map((row) => row[column]));
    const [ofStarts, ofEnds] = [softmax(starts), softmax(ends)];
    const scored = (i, j) => ({ score: starts[i] + ends[j], confidence: ofStarts[i] * ofEnds[j] });

    let span = { score: -Infinity };
    for (let i = 1; i < rows.length; i++) {
      const j = i + argmax(ends.slice(i, i + this.longestAnswer));
      if (starts[i] + ends[j] > span.score) {
        span = { ...scored(i, j), first: window.start + i - 1, last: window.start + j - 1 };
      }
    }
    return { span, none: scored(0, 0) };
  }

  /** No answer wins only if even the window that is least sure of it prefers it. */
  best(read) {
    if (!read.length) return { confidence: 0 };
    const { span } = read[argmax(read.map((each) => each.span.score))];
    const { none } = read[argmax(read.map((each) => -each.none.score))];
    return this.noAnswer && none.score > span.score ? none : span;
  }
}
