// Translation, sentence by sentence if the model learned single ones.

import { sum } from "../numbers.js";
import { Rows } from "../rows.js";
import { Request, search } from "../search.js";
import { Task, withNotices } from "../task.js";
import { strip } from "../text.js";
import { compile } from "../tokenizer.js";

export default class Translate extends Task {
  async start(files) {
    this.unspaced = compile(this.unspacedPattern);
    this.spaced = this.spacedPattern && compile(this.spacedPattern);
    if (this.sentenceLanguage) {
      this.sentencex = await import("../../vendor/sentencex-wasm/sentencex.js");
      await this.sentencex.default({ module_or_path: await files.sentencex });
    }
  }

  async predictOne(text) {
    const sources = this.sentencesOf(strip(text)).map((sentence) => this.encode(sentence));
    const requests = [];
    let prediction = "";
    for (const source of sources) {
      const request = new Request([this.startId], this.limitFor(source), this.rules);
      const tokens = [];
      for await (const token of search(await Rows.ofSource(this.graphs, source), request)) tokens.push(token);
      if (requests.length && !this.endsUnspaced(requests.at(-1).text)) prediction += " ";
      prediction += request.text = this.decode(tokens);
      requests.push(request);
    }
    const logProb = sum(requests.map((request) => request.logProb));
    const count = sum(requests.map((request) => request.tokens.length));
    return withNotices(
      { prediction, confidence: Math.exp(logProb / Math.max(1, count)) },
      { unknown_text: this.isUnknown(text, sources.flat()), length: requests.some((request) => request.wasCut) },
    );
  }

  sentencesOf(text) {
    const parts = this.sentenceLanguage ? this.sentencex.segment(this.sentenceLanguage, text) : [text];
    return parts.map(strip).filter(Boolean);
  }

  encode(sentence) {
    const text = this.checkedText(this.prefix + sentence, this.mostCharacters);
    const { ids } = this.tokenizer.addSpecialTokens(this.tokenizer.encode(text));
    if (ids.length > this.maxLength) throw this.tooLong(ids.length);
    return ids;
  }

  limitFor(source) {
    const usual = Math.max(this.lengthRatio * source.length + this.spareTokens, this.rules.min_new_tokens);
    return Math.min(usual, this.maxLength);
  }

  decode(tokens) {
    let text = this.tokenizer.decode(tokens.filter((token) => !this.hiddenIds.includes(token)));
    if (this.strips) text = strip(text);
    return this.spaced ? text.replace(this.spaced, "$1$2") : text;
  }

  /** Chinese and Japanese put no space between sentences. */
  endsUnspaced(text) {
    return [...text].slice(-2).join("").search(this.unspaced) >= 0;
  }
}
