// Where each token lies in its text, which the JavaScript library does not say.
//
// Each character is normalized and spelled by itself, which tells how many bytes it adds to the tokens.
// White space is not counted on either side, since normalizers and pre-tokenizers add it and drop it.

import { composed, isSpace, placesBeforeComposing } from "./text.js";

const encoder = new TextEncoder();

/** For each token of `tokenizer.encode(composed(text))`, its {start, end} in the code points of `text`. */
export function offsetsOf(tokenizer, text) {
  const spelled = (part) => {
    const normalized = tokenizer.normalize(part);
    return normalized && tokenizer.preTokenize(normalized, { section_index: 0 }).join("");
  };
  const spaces = new Set([..." \t\n\r"].flatMap((space) => [space, ...spelled(`${space}a`).slice(0, -1)]));
  const size = (piece) => encoder.encode([...piece].filter((each) => !spaces.has(each)).join("")).length;

  // For each byte, the character that it stems from.
  const [whole, places] = [composed(text), placesBeforeComposing(text)];
  const [origins, sizes] = [[], new Map()];
  for (const { 0: character, index } of whole.matchAll(/./gsu)) {
    if (!sizes.has(character)) sizes.set(character, size(spelled(character)));
    const followsSpace = index > 0 && isSpace(whole[index - 1]);
    const origin = { start: places[index], end: places[index + character.length], followsSpace };
    for (let i = 0; i < sizes.get(character); i++) origins.push(origin);
  }

  // For each token, how many of those bytes it holds.
  const counts = tokenizer.words(whole).flatMap((word) => {
    return typeof word === "string" ? countsOf(word, tokenizer.model, size) : size(spelled(word.content));
  });
  const last = { start: places.at(-1), end: places.at(-1) };
  let done = 0;
  return counts.map((count) => {
    const { start, end, followsSpace } = origins[done] ?? last;
    done += count;
    // A token of white space is empty. If the text has none there, it stands for the character after it.
    if (count === 0) return { start, end: followsSpace ? start : end };
    return { start, end: (origins[done - 1] ?? last).end };
  });
}

function countsOf(word, model, size) {
  const [pieces, prefix] = [model([word]), model.config.continuing_subword_prefix ?? ""];
  let rest = word;
  return pieces.map((piece, i) => {
    if (model.byte_fallback && /^<0x[0-9A-F]{2}>$/.test(piece)) return /<0x(09|0A|0D|20)>/.test(piece) ? 0 : 1;
    // An unknown token stands for one character in BPE, and for the whole word in WordPiece.
    if (piece === model.unk_token) piece = pieces.length === 1 ? word : ([...rest][0] ?? "");
    else if (i > 0 && piece.startsWith(prefix)) piece = piece.slice(prefix.length);
    rest = rest.slice(piece.length);
    return size(piece);
  });
}
