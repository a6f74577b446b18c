// Named entities: a BIO tag for each word, read from its first token.

import { argmax, mean, softmax } from "../numbers.js";
import { Task, withNotices } from "../task.js";
import { composed, placesBeforeComposing } from "../text.js";
import { compile } from "../tokenizer.js";

const OUTSIDE = "O";

export default class Tag extends Task {
  start() {
    this.word = compile(this.wordPattern);
    this.unspaced = this.unspacedPattern && new RegExp(compile(this.unspacedPattern), "uy");
    this.insideCluster = this.clusterPattern && new RegExp(compile(this.clusterPattern), "uy");
  }

  async predictOne(text) {
    const words = this.wordsOf(text);
    const ids = words.flatMap((word) => word.ids);
    await this.tag(words, ids);
    this.keepClustersWhole(text, words);

    const characters = [...text];
    const prediction = entities(words).map(({ type, members }) => {
      const [start, end] = [members[0].start, members.at(-1).end];
      const confidence = mean(members.map((word) => word.probability));
      return { text: characters.slice(start, end).join(""), type, start, end, confidence };
    });
    const confidence = words.reduce((least, word) => Math.min(least, word.probability), 1);
    return withNotices({ prediction, confidence }, { unknown_text: this.isUnknown(text, ids, () => ids) });
  }

  /** The words are the composed text's, and their places are in `text`. One with no token stays outside. */
  wordsOf(text) {
    const places = placesBeforeComposing(text);
    return Array.from(composed(text).matchAll(this.word), ({ 0: word, index }) => {
      const needsSpace = this.unspaced && !matchesAt(this.unspaced, word, 0) && !this.markers.includes(word);
      const ids = this.tokenizer.encode(needsSpace ? ` ${word}` : word);
      return { ids, start: places[index], end: places[index + word.length], tag: OUTSIDE, probability: 1 };
    });
  }

  /** Windows overlap by half. Each word is read in the one whose middle half holds it. */
  async tag(words, ids) {
    const readAt = (word) => Math.min(this.lead, word.ids.length - 1);
    const owners = words.flatMap((word) => word.ids.map((_, i) => (i === readAt(word) ? word : null)));
    const size = this.room();
    const margin = Math.floor(size / 4);
    const windows = [];
    for (let done = 0; done < ids.length; done = windows.at(-1).stop) {
      const start = Math.max(0, Math.min(done - margin, ids.length - size));
      const stop = start + size >= ids.length ? ids.length : start + size - margin;
      windows.push({ ...this.tokenizer.addSpecialTokens(ids.slice(start, start + size)), start, done, stop });
    }
    await this.graphs.model.read(windows, ({ logits }, number) => {
      const { starts, start, done, stop } = windows[number];
      for (let i = done; i < stop; i++) {
        if (!owners[i]) continue;
        const probabilities = softmax(logits[starts[0] + i - start]);
        const best = argmax(probabilities);
        Object.assign(owners[i], { tag: this.tags[best], probability: probabilities[best] });
      }
    });
  }

  /** A word that starts inside a grapheme cluster goes with the word before it. */
  keepClustersWhole(text, words) {
    if (!this.insideCluster) return;
    const units = [0]; // before each code point
    for (const character of text) units.push(units.at(-1) + character.length);
    for (let i = 1; i < words.length; i++) {
      if (!matchesAt(this.insideCluster, text, units[words[i].start])) continue;
      const before = words[i - 1].tag;
      words[i].tag = before === OUTSIDE ? OUTSIDE : `I${before.slice(1)}`;
    }
  }
}

/** Each entity's type and its words. A stray I- begins one. */
function entities(words) {
  const found = [];
  for (const [i, word] of words.entries()) {
    const [type, latest] = [word.tag.slice(2), found.at(-1)];
    const goesOn = word.tag.startsWith("I-") && latest?.type === type && latest.members.at(-1) === words[i - 1];
    if (goesOn) latest.members.push(word);
    else if (word.tag !== OUTSIDE) found.push({ type, members: [word] });
  }
  return found;
}

function matchesAt(sticky, text, index) {
  sticky.lastIndex = index;
  return sticky.test(text);
}
