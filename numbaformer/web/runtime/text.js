// Text as Python treats it. A length or a place counts code points, where JavaScript's counts UTF-16 units.

const SPACE = /[\p{White_Space}\x1c-\x1f]/u;
const MOST_MARKS = 30; // Unicode's own limit on a run of combining marks

export const composed = (text) => text.normalize("NFC");
export const isSpace = (character) => SPACE.test(character);
export const escaped = (text) => text.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&"); // for a RegExp

export function lengthOf(text) {
  let length = 0;
  for (const _ of text) length++;
  return length;
}

export function strip(text) {
  let [start, end] = [0, text.length];
  while (start < end && isSpace(text[start])) start++;
  while (start < end && isSpace(text[end - 1])) end--;
  return text.slice(start, end);
}

/** For each UTF-16 unit of the composed text, and for its end, the number of code points before it in `text`. */
export function placesBeforeComposing(text) {
  const places = [];
  let start = 0;
  for (const letter of text === composed(text) ? text : lettersWithMarks(text)) {
    const [stop, characters] = [start + lengthOf(letter), [...composed(letter)]];
    for (const [i, character] of characters.entries()) {
      // Marks that found no composed form stay behind their letter, so they are counted from its end.
      const place = i === 0 ? start : Math.max(start, stop - (characters.length - i));
      places.push(...Array(character.length).fill(place));
    }
    start = stop;
  }
  places.push(start);
  return places;
}

function* lettersWithMarks(text) {
  let letter = "";
  for (const character of text) {
    const joins = isCombining(character) || composed(letter + character) !== composed(letter) + composed(character);
    if (letter && (!joins || lengthOf(letter) > MOST_MARKS)) {
      yield letter;
      letter = "";
    }
    letter += character;
  }
  if (letter) yield letter;
}

/** Whether its combining class is not 0. Only then does it trade places with the mark of the highest class. */
function isCombining(character) {
  const [first] = character.normalize("NFD");
  return first === "\u0345" || `\u0345${first}`.normalize("NFD") !== `\u0345${first}`;
}
