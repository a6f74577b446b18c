// Sequences that are being written, with their KV cache. export/runner.py has the same in Python.

import { flag, floats, integers, padded } from "./graph.js";
import { finite } from "./numbers.js";

const CHUNK = 64; // tokens of a prompt in one pass, so that Stop is heard during a long one

export class Rows {
  /** One row. `memory` is what a translator's encoder made of the source. */
  constructor(decoder, memory = {}) {
    Object.assign(this, { decoder, memory });
    this.clear();
  }

  static async ofSource({ encoder, decoder }, ids) {
    const feeds = padded([{ ids }]);
    const { last_hidden_state } = await encoder.run(feeds);
    return new Rows(decoder, { encoder_hidden_states: last_hidden_state, encoder_attention_mask: feeds.attention_mask });
  }

  clear() {
    this.texts = [[]]; // each row's tokens in the cache
    this.past = {};
    for (const [name, [, heads, , size]] of this.decoder.inputs) {
      if (name.startsWith("past_key_values.")) this.past[name] = floats(new Float32Array(0), [1, heads, 0, size]);
    }
  }

  /** The logits after one text. What the cache holds of it already, such as a chat's earlier turns, is kept. */
  async prefill(ids) {
    const [known] = this.texts;
    let shared = 0;
    while (shared < ids.length - 1 && known[shared] === ids[shared]) shared++;
    this.cutBack(this.texts.length === 1 ? shared : 0);

    let logits;
    for (let start = this.texts[0].length; start < ids.length; start += CHUNK) {
      [logits] = await this.feed([ids.slice(start, start + CHUNK)]);
    }
    return logits;
  }

  /** Appends as many tokens to each row, and gives each row's next logits. */
  async feed(tokens) {
    const [rows, before, length] = [tokens.length, this.texts[0].length, tokens[0].length];
    // The memory's keys and values stay as the first pass left them.
    const renewed = Object.keys(this.past).filter((name) => before === 0 || !name.includes(".encoder."));
    const present = (name) => name.replace("past_key_values", "present");
    const feeds = {
      input_ids: integers(tokens.flat(), [rows, length]),
      attention_mask: integers(Array(rows * (before + length)).fill(1), [rows, before + length]),
      use_cache_branch: flag(before > 0),
      ...this.memory,
      ...this.past,
    };
    const outputs = await this.decoder.run(feeds, ["logits", ...renewed.map(present)]);
    for (const name of renewed) this.past[name] = outputs[present(name)];
    this.texts = this.texts.map((text, row) => [...text, ...tokens[row]]);

    const { data, dims } = outputs.logits;
    const ends = tokens.map((_, row) => (row + 1) * dims[1] * dims[2]);
    return ends.map((end) => finite(data.subarray(end - dims[2], end)));
  }

  /** Each row becomes a copy of its parent. Rows share their source, so its tensors change only in number. */
  reorder(parents) {
    const isResized = parents.length !== this.texts.length;
    for (const tensors of [this.memory, this.past]) {
      for (const name of Object.keys(tensors)) {
        if (isResized || !name.includes("encoder")) tensors[name] = gathered(tensors[name], parents);
      }
    }
    this.texts = parents.map((parent) => this.texts[parent]);
  }

  cutBack(length) {
    const before = this.texts[0].length;
    if (length === before && this.texts.length === 1) return;
    const isRecurrent = Object.values(this.past).some(({ dims }) => dims[2] !== before);
    if (length === 0 || isRecurrent) return this.clear();
    for (const [name, { data, dims }] of Object.entries(this.past)) {
      const [, heads, , size] = dims;
      const kept = new Float32Array(heads * length * size);
      for (let head = 0; head < heads; head++) {
        kept.set(data.subarray(head * before * size, (head * before + length) * size), head * length * size);
      }
      this.past[name] = floats(kept, [1, heads, length, size]);
    }
    this.texts = [this.texts[0].slice(0, length)];
  }
}

function gathered(tensor, rows) {
  const { type, data, dims } = tensor;
  const size = data.length / dims[0];
  const copy = new data.constructor(rows.length * size);
  for (const [i, row] of rows.entries()) copy.set(data.subarray(row * size, (row + 1) * size), i * size);
  return new tensor.constructor(type, copy, [rows.length, ...dims.slice(1)]);
}
