// What the tasks with one answer for a text, or for a pair, have in common.

import { Task, withNotices } from "./task.js";
import { strip } from "./text.js";
import { windowsOf } from "./windows.js";

/** A subclass has `decide(windows, isPair)`, which is given each window's outputs, and `blank()`. */
export class SequenceTask extends Task {
  async predict(examples) {
    const rows = examples.map((texts) => this.checked(texts).map(strip));
    const results = await this.predictRows(rows.filter((texts) => texts.some(Boolean)));
    return rows.map((texts) => (texts.some(Boolean) ? results.shift() : this.blank()));
  }

  async predictRows(rows) {
    const windows = rows.map((texts) => this.windows(texts));
    const outputs = await this.graphs.model.read(windows.flat());
    return rows.map((texts, row) => {
      const ids = windows[row].flatMap((window) => window.ids);
      const result = this.decide(outputs.splice(0, windows[row].length), texts.length === 2);
      return withNotices(result, { unknown_text: texts.some((text) => this.isUnknown(text, ids)) });
    });
  }

  windows([first, ...second]) {
    const texts = [this.prefix + first, ...second].map((text) => this.tokenizer.encode(text));
    const windows = windowsOf(texts, this.room(texts.length), this.prefixLength, this.passages[texts.length - 1]);
    return windows.map((window) => this.tokenizer.addSpecialTokens(...window));
  }
}
