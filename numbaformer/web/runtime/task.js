// What every task has. The worker gives it the `tokenizer`, the `graphs`, a `maxLength` and its own settings.

import { Refusal } from "./refusal.js";
import { composed, lengthOf } from "./text.js";

const MOST_CHARACTERS = 1_000_000; // of a text that is read whole
const MOST_LETTERS_LOST = 0.25;
const MOST_CHARACTERS_LOST = 0.5; // a few lost emoji leave a text's sense

export class Task {
  /** An example is a list of one text or two. */
  async predict(examples) {
    const results = [];
    for (const texts of examples) results.push(await this.predictOne(...this.checked(texts)));
    return results;
  }

  checked(texts) {
    if (!this.textsAtOnce.includes(texts.length) || texts.some((text) => typeof text !== "string")) {
      throw new Refusal("refused", `An example must be a list of ${this.textsAtOnce.join(" or ")} text(s).`);
    }
    return texts.map((text) => this.checkedText(text));
  }

  checkedText(text, most = MOST_CHARACTERS) {
    if (text.length > most && lengthOf(text) > most) {
      throw new Refusal("too_long", `The model reads at most ${most.toLocaleString("en")} characters.`);
    }
    if (/\p{Surrogate}/u.test(text)) {
      throw new Refusal("refused", "The text is not valid Unicode: it holds half of a surrogate pair.");
    }
    return text;
  }

  /** How many tokens of one text or two fit beside the special ones. */
  room(texts = 1) {
    return this.maxLength - this.tokenizer.addSpecialTokens(...Array(texts).fill([])).ids.length;
  }

  /** A longer text cannot fit, so it need not be tokenised to find that out. */
  get mostCharacters() {
    return Math.max(20_000, 100 * this.maxLength);
  }

  tooLong(tokens) {
    const counts = `${this.maxLength.toLocaleString("en")} tokens, and this has ${tokens.toLocaleString("en")}`;
    return new Refusal("too_long", `The model's limit is ${counts}.`);
  }

  /**
   * Whether the vocabulary cannot spell much of a text, of which the model read these `ids`.
   * Counting tokens would mislead, since one unknown token may stand for a whole sentence.
   */
  isUnknown(text, ids, encode = () => this.tokenizer.encode(text)) {
    const { unknownId } = this.tokenizer;
    if (!ids.includes(unknownId)) return false;
    const spelled = this.tokenizer.decode(encode().filter((id) => id !== unknownId));
    function lost(kinds) {
      const [given, left] = [text, spelled].map((each) => composed(each).match(kinds)?.length ?? 0);
      return (given - left) / Math.max(1, given);
    }
    return lost(/[\p{L}\p{N}]/gu) > MOST_LETTERS_LOST || lost(/[\p{L}\p{N}\p{P}\p{S}]/gu) > MOST_CHARACTERS_LOST;
  }
}

/** `codes` says of each notice whether it applies. The page has the words for them. */
export function withNotices(result, codes) {
  const notices = Object.keys(codes).filter((code) => codes[code]).map((code) => ({ code }));
  return notices.length ? { ...result, notices } : result;
}
