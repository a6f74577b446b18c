import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { button, element } from "../dom.js";
import { Failure } from "../failure.js";
import { textField } from "../fields.js";
import { bar, bars, pane } from "../parts.js";
import { Passage } from "../passage.js";
import { say } from "../words.js";

export const about = "Guesses the word that each [MASK] hides.";

const MASK = /\[MASK\]|<mask>/g;

export function build(model) {
  const field = textField("first", model.view.first ?? "Text", { hint: "The capital of France is [MASK]." });
  const insert = () => {
    field.box.setRangeText("[MASK]", field.box.selectionStart, field.box.selectionEnd, "end");
    field.box.dispatchEvent(new Event("input"));
    field.box.focus();
  };
  return asking(model, {
    fields: [field],
    action: "Fill in",
    others: [button(say("Insert [MASK]"), insert)],
    async run([text], signal, show) {
      const matches = [...text.matchAll(MASK)];
      if (!matches.length) throw new Failure("no_mask");
      const [{ masks, notices }] = await backend.predict([[text]], { signal });
      const marks = matches.map((match, i) => {
        const start = Array.from(text.slice(0, match.index)).length;
        return {
          start,
          end: start + match[0].length,
          text: masks[i][0].token,
          wrap: (nodes) => element("mark", {}, nodes),
        };
      });
      const passage = new Passage(text, { marks, className: "large" });
      const lists = masks.map((each, i) => candidates(each, masks.length > 1 && i + 1));
      show({
        content: [pane("Its best guess", passage), lists],
        notices,
        attention: { request: { text }, passages: [passage] },
      });
    },
  });
}

function candidates(mask, number) {
  const name = number ? say("Candidates for mask {number}", { number }) : say("Candidates");
  const listed = mask.map(({ token, probability }, place) =>
    bar(token, probability, { isChosen: place === 0 }),
  );
  return element("div", { className: "named" }, element("h3", {}, name), bars(listed));
}
