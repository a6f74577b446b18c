import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { textField } from "../fields.js";
import { aside, bar, bars, noticeList, pane } from "../parts.js";
import { Passage } from "../passage.js";
import { percent } from "../words.js";

export const tab = "Rank passages";
export const about = "Puts passages in order, by how well they answer a question.";

export const build = (model) =>
  ranking(model, {
    query: "Question",
    meaning: "Relevance: how likely the model thinks it is that the passage answers the question.",
    spell: percent,
  });

/** `meaning` explains the scores, and `spell` writes one. */
export function ranking(model, { query: name, meaning, spell }) {
  return asking(model, {
    fields: [
      textField("first", name, { rows: 1, hint: "What are you looking for?" }),
      textField("second", "Passages, one a line", { rows: 7, hint: "Type or paste several passages" }),
    ],
    action: "Rank",
    async run([query, lines], signal, show) {
      const documents = lines.split("\n").filter((line) => line.trim());
      const results = await backend.rank(query, documents, { signal });
      const passages = [query, ...documents].map((text) => new Passage(text));
      const most = Math.max(1, results[0].score); // a dot product may pass 1
      const items = results.map(({ index, score, notices }, place) => {
        const item = bar(passages[1 + index].node, score / most, {
          value: spell(score),
          isChosen: place === 0,
        });
        item.append(noticeList(notices));
        return item;
      });
      show({
        content: [pane(name, passages[0]), bars(items, "ranked"), aside(meaning)],
        attention: { request: { text: query, documents }, passages },
      });
    },
  });
}
