// A text or a pair that is too long for an encoder, as windows that overlap. inference/windows.py has the same.

import { sum } from "./numbers.js";

/**
 * Windows of `size` ids that together hold every id of one text or two. Each window is a list of its texts.
 * The first text starts with `prompt` ids, which every window repeats. A window holds up to `passage` ids
 * of the longer text, or as many as the shorter text has.
 */
export function windowsOf(whole, size, prompt, passage) {
  if (sum(whole.map((ids) => ids.length)) <= size) return [whole];
  const repeated = whole[0].slice(0, Math.min(prompt, Math.floor(size / 3)));
  const texts = [whole[0].slice(repeated.length), ...whole.slice(1)];
  const lengths = texts.map((ids) => ids.length);
  const most = texts.length === 2 ? Math.max(passage, Math.min(...lengths)) : passage;
  const sizes = share(size - repeated.length, lengths).map((each) => Math.min(most, each));
  const count = Math.max(...lengths.map((length, i) => countWindows(length, sizes[i])));
  return Array.from({ length: count }, (_, number) => {
    const [first, ...second] = texts.map((ids, i) => part(ids, sizes[i], number, count));
    return [[...repeated, ...first], ...second];
  });
}

/** Each text's room in a window. A pair's shorter text stays whole if it leaves the other a quarter. */
function share(size, lengths) {
  if (lengths.length === 1) return [size];
  const least = Math.min(...lengths);
  const shorter = least <= Math.floor((size * 3) / 4) ? least : Math.floor(size / 2);
  return lengths[0] <= lengths[1] ? [shorter, size - shorter] : [size - shorter, shorter];
}

/** Neighbours share a quarter of their room. */
function countWindows(length, size) {
  const overlap = Math.floor(size / 4);
  return length <= size ? 1 : Math.ceil((length - overlap) / (size - overlap));
}

/** The parts are evenly spaced and of one length, so that each has the same say. */
function part(ids, size, number, count) {
  if (ids.length <= size) return ids;
  const overlap = Math.floor(size / 4);
  const length = overlap + Math.ceil((ids.length - overlap) / count);
  const start = Math.floor((number * (ids.length - length)) / (count - 1));
  return ids.slice(start, start + length);
}
