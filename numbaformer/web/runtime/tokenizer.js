// Text to ids and back, as text/tokenizer.py has it. A literal </s> stays text.

import * as library from "../vendor/tokenizers/tokenizers.js";
import { Metaspace, trimEnd, trimStart } from "./corrections.js";
import { escaped } from "./text.js";

const CONTEXT = 8; // tokens; some decoders drop the space before a first word, and a character has up to 4 bytes

export class Tokenizer {
  /** `vocabulary` has what Python found in the specification, and some texts with the ids that it gave them. */
  constructor(specification, { vocabulary }) {
    Object.assign(this, vocabulary);
    this.library = new library.Tokenizer(specification, {});
    this.model = this.library.model;
    this.normalize = this.library.normalizer ?? ((text) => text);
    this.preTokenize = corrected(this.library.pre_tokenizer, specification.pre_tokenizer) ?? ((text) => [text]);

    const added = specification.added_tokens;
    this.markers = this.finders(added.filter((token) => !token.special));
    this.controls = this.finders(added);

    for (const [text, ids] of this.samples) {
      if (String(this.encode(text)) !== String(ids)) {
        throw new Error(`This browser cuts “${text}” into other tokens than the model expects.`);
      }
    }
  }

  /** Without special tokens. */
  encode(text, finders = this.markers) {
    return this.words(text, finders).flatMap((word) => {
      return word.id ?? this.model([word]).map((piece) => this.model.tokens_to_ids.get(piece) ?? this.unknownId);
    });
  }

  /** For a rendered chat template, in which </s> is that token. */
  encodeWithControlTokens(text) {
    return this.encode(text, this.controls);
  }

  /** The strings that the model cuts into tokens. An added token stands among them as its entry. */
  words(text, { inRaw, inNormalized } = this.markers) {
    const parts = inRaw(text).flatMap((part) => (typeof part === "string" ? inNormalized(this.normalize(part)) : part));
    return parts.flatMap((part, i) => (typeof part === "string" ? this.preTokenize(part, { section_index: i }) : part));
  }

  /** Some added tokens are looked for before a text is normalized, and the others after. */
  finders(tokens) {
    const normalized = tokens.filter((token) => token.normalized);
    return {
      inRaw: finder(tokens.filter((token) => !token.normalized)),
      inNormalized: finder(normalized.map((token) => ({ ...token, content: this.normalize(token.content) }))),
    };
  }

  /** The text, without special tokens. A model may have more ids than its vocabulary, and those spell nothing. */
  decode(ids) {
    const known = ids.filter((id) => this.library.id_to_token(id) !== undefined);
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    return known.length ? this.library.decode(known, options) : "";
  }

  /** The ids of one text or a pair among their special tokens, with where each text and the second segment start. */
  addSpecialTokens(...texts) {
    let [ids, second] = [[], 0];
    const starts = [];
    for (const [part, segment] of this.templates[texts.length - 1]) {
      if (typeof part === "string") starts["AB".indexOf(part)] = ids.length;
      ids = ids.concat(typeof part === "string" ? texts["AB".indexOf(part)] : part);
      if (!segment) second = ids.length;
    }
    return { ids, starts, second };
  }
}

/** A function that cuts a text into these tokens and the strings between them. */
function finder(tokens) {
  const byContent = new Map(tokens.map((token) => [token.content, token]));
  const longestFirst = [...byContent.keys()].filter(Boolean).sort((a, b) => b.length - a.length);
  const pattern = new RegExp(`(${longestFirst.map(escaped).join("|") || "(?!)"})`, "u");
  return function cut(text) {
    const parts = text.split(pattern).map((part, i) => (i % 2 ? byContent.get(part) : part));
    for (let i = 1; i < parts.length; i += 2) {
      if (parts[i].lstrip) parts[i - 1] = trimEnd(parts[i - 1]);
      if (parts[i].rstrip) parts[i + 1] = trimStart(parts[i + 1]);
    }
    return parts.filter(Boolean);
  };
}

function corrected(step, config) {
  if (config?.type === "Metaspace") return new Metaspace(config);
  if (config?.type === "Sequence") {
    step.tokenizers = step.tokenizers.map((each, i) => corrected(each, config.pretokenizers[i]));
  }
  return step;
}

/** A RegExp from a pattern that Python's `re` and the Rust library read alike. */
export function compile(pattern) {
  return new library.SplitPreTokenizer({ pattern: { Regex: pattern } }).pattern;
}

/** An incremental detokenizer: the text that tokens add, one at a time, to those `before` them. */
export class Detokenizer {
  constructor(tokenizer, before) {
    this.tokenizer = tokenizer;
    this.context = before.slice(-CONTEXT); // the tokens of the latest piece that was given out
    this.pending = [];
    while (this.context.length > 1 && tokenizer.decode(this.context).startsWith("\ufffd")) {
      this.context.shift(); // it was cut inside a character
    }
  }

  /** Nothing, until its characters are whole. */
  add(token) {
    this.pending.push(token);
    const piece = this.rest();
    if (!piece || (piece.endsWith("\ufffd") && this.pending.length <= CONTEXT)) return "";
    [this.context, this.pending] = [this.pending, []];
    return piece;
  }

  /** The text of the tokens that are held back. */
  rest() {
    const whole = [...this.tokenizer.decode([...this.context, ...this.pending])];
    return whole.slice([...this.tokenizer.decode(this.context)].length).join("");
  }
}
