// Where @huggingface/tokenizers cuts or spells a text in another way than the Rust library, which Python uses.
// Importing this file replaces those methods. They are those of the version that the export pins.

import * as library from "../vendor/tokenizers/tokenizers.js";

const CHINESE = /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const CONTROL = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/gu;
const PUNCTUATION = /[\p{P}!-/:-@[-`{-~]/gu;
const WORD = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;
const WORDS = new RegExp(String.raw`[${WORD}]+|[^${WORD}\p{White_Space}]+`, "gu");
const GPT2_WORDS = /'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

const encoder = new TextEncoder();
const strictDecoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

// Normalizers.

/** Each character by itself: JavaScript would give a word's last Σ the final form. */
const lowercase = (text) => text.replaceAll("Σ", "σ").toLowerCase();

library.LowercaseNormalizer.prototype.normalize = lowercase;

library.BertNormalizer.prototype.normalize = function (text) {
  const { clean_text, handle_chinese_chars, strip_accents, lowercase: lowers } = this.config;
  if (clean_text) text = text.replace(CONTROL, "").replace(/\p{White_Space}/gu, " ");
  if (handle_chinese_chars) text = text.replace(CHINESE, " $& ");
  if (strip_accents ?? lowers) text = this.strip_accents(text);
  return lowers ? lowercase(text) : text;
};

library.PrependNormalizer.prototype.normalize = function (text) {
  return text && this.config.prepend + text;
};

library.ReplaceNormalizer.prototype.normalize = function (text) {
  return text && text.replaceAll(this.pattern, () => this.config.content);
};

export const trimStart = (text) => text.replace(/^\p{White_Space}+/u, "");
export const trimEnd = (text) => text.replace(/(?<!\p{White_Space})\p{White_Space}+$/u, "");

library.StripNormalizer.prototype.normalize = function (text) {
  if (this.config.strip_left) text = trimStart(text);
  return this.config.strip_right ? trimEnd(text) : text;
};

/** The library stands NFKC in for SentencePiece's table, from which it differs on emoji and much else. */
library.PrecompiledNormalizer.prototype.normalize = function (text) {
  this.replacement ??= characterMap(this.charsmap);
  const graphemes = /^[ -~]*$/.test(text) ? text : Array.from(new Intl.Segmenter().segment(text), (each) => each.segment);
  let normalized = "";
  for (const grapheme of graphemes) {
    const whole = encoder.encode(grapheme).length < 6 ? this.replacement(grapheme) : null;
    normalized += whole ?? Array.from(grapheme, (character) => this.replacement(character) ?? character).join("");
  }
  return normalized;
};

/** The table is a double-array trie, whose leaves point into the strings that follow it. */
function characterMap(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const [size] = new Uint32Array(bytes.buffer, 0, 1);
  const [units, strings] = [new Uint32Array(bytes.buffer, 4, size / 4), bytes.subarray(4 + size)];
  const offset = (unit) => (unit >>> 10) << ((unit & 0x200) >> 6);

  return function replacement(text) {
    let node = offset(units[0]);
    for (const byte of encoder.encode(text)) {
      const unit = units[(node ^= byte)];
      if (byte === 0 || (unit & 0x800000ff) !== byte) return null;
      node ^= offset(unit);
      if (unit & 0x100) {
        const start = units[node] & 0x7fffffff;
        return strictDecoder.decode(strings.subarray(start, strings.indexOf(0, start)));
      }
    }
    return null;
  };
}

// Pre-tokenizers.

/** Cuts a text at a pattern's matches. The behaviour says what becomes of each. */
function split(text, pattern, behavior, invert = false) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(pattern)) {
    if (match.index > end) parts.push({ part: text.slice(end, match.index), isMatch: invert });
    parts.push({ part: match[0], isMatch: !invert });
    end = match.index + match[0].length;
  }
  if (end < text.length) parts.push({ part: text.slice(end), isMatch: invert });

  const words = [];
  for (const [i, { part, isMatch }] of parts.entries()) {
    const joins = i > 0 && JOINS[behavior]?.(parts[i - 1].isMatch, isMatch);
    if (joins) words[words.length - 1] += part;
    else if (!(isMatch && behavior === "Removed")) words.push(part);
  }
  return words.filter(Boolean);
}

const JOINS = {
  MergedWithPrevious: (followsMatch, isMatch) => isMatch && !followsMatch,
  MergedWithNext: (followsMatch, isMatch) => followsMatch && !isMatch,
  Contiguous: (followsMatch, isMatch) => followsMatch === isMatch,
};

library.SplitPreTokenizer.prototype.pre_tokenize_text = function (text) {
  return split(text, this.pattern, this.config.behavior, this.config.invert);
};

library.DigitsPreTokenizer.prototype.pre_tokenize_text = function (text) {
  return split(text, /\p{N}/gu, this.config.individual_digits ? "Isolated" : "Contiguous");
};

library.PunctuationPreTokenizer.prototype.pre_tokenize_text = function (text) {
  return split(text, PUNCTUATION, this.config.behavior);
};

const betweenSpaces = (text) => text.match(/\P{White_Space}+/gu) ?? [];

library.WhitespaceSplitPreTokenizer.prototype.pre_tokenize_text = betweenSpaces;

library.WhitespacePreTokenizer.prototype.pre_tokenize_text = (text) => text.match(WORDS) ?? [];

library.BertPreTokenizer.prototype.pre_tokenize_text = (text) =>
  betweenSpaces(text).flatMap((word) => split(word, PUNCTUATION, "Isolated"));

const inBytes = library.ByteLevelPreTokenizer.prototype.pre_tokenize_text;
library.ByteLevelPreTokenizer.prototype.pre_tokenize_text = function (text) {
  this.pattern = GPT2_WORDS;
  return inBytes.call(this, text);
};

/** The library's own keeps no settings, so the tokenizer puts this in its place. */
export class Metaspace extends library.MetaspacePreTokenizer {
  constructor(config) {
    super(config);
    this.splits = config.split ?? true;
  }

  pre_tokenize_text(text, options) {
    const [spaced] = super.pre_tokenize_text(text, options);
    return this.splits ? split(spaced, new RegExp(this.replacement, "gu"), "MergedWithNext") : [spaced];
  }
}

// Decoders.

library.MetaspaceDecoder.prototype.decode_chain = function (tokens) {
  const first = this.config.prepend_scheme === "never" ? " " : "";
  return tokens.map((token, i) => token.replaceAll(this.replacement, i === 0 ? first : " "));
};

/** Bytes that spell no text are a replacement character each. */
library.ByteFallbackDecoder.prototype.decode_chain = function (tokens) {
  const decoded = [];
  let bytes = [];
  function flush() {
    try {
      if (bytes.length) decoded.push(strictDecoder.decode(Uint8Array.from(bytes)));
    } catch {
      decoded.push("\ufffd".repeat(bytes.length));
    }
    bytes = [];
  }
  for (const token of tokens) {
    if (/^<0x[0-9a-f]{2}>$/i.test(token)) {
      bytes.push(parseInt(token.slice(3, 5), 16));
    } else {
      flush();
      decoded.push(token);
    }
  }
  flush();
  return decoded;
};
