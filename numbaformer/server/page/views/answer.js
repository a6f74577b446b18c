import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element, reveal } from "../dom.js";
import { textField } from "../fields.js";
import { headline, pane, sureness } from "../parts.js";
import { Passage } from "../passage.js";
import { say } from "../words.js";

export const about = "Finds the answer to a question in a passage.";

export function build(model) {
  return asking(model, {
    fields: [
      textField("first", model.view.first ?? "Question", { rows: 1, hint: "Ask about the passage" }),
      textField("second", model.view.second ?? "Passage", {
        rows: 7,
        hint: "Paste a text that holds the answer",
      }),
    ],
    action: "Find the answer",
    async run(texts, signal, show) {
      const [{ prediction, confidence, start, end, notices }] = await backend.predict([texts], { signal });
      const marks = prediction ? [{ start, end, wrap: (nodes) => element("mark", {}, nodes) }] : [];
      const question = new Passage(texts[0]);
      const passage = new Passage(texts[1], { marks });
      const found = headline(prediction || say("The passage holds no answer"), sureness(confidence));
      show({
        content: [found, pane("Question", question), pane("Passage", passage)],
        notices,
        attention: { request: { text: texts }, passages: [question, passage] },
      });
      if (prediction) reveal(passage.node.querySelector("mark"), passage.node.parentNode);
    },
  });
}
