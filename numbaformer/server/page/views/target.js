import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element } from "../dom.js";
import { textField } from "../fields.js";
import { pane } from "../parts.js";
import { Passage } from "../passage.js";

export const about = "Translates a text.";

export function build(model) {
  return asking(model, {
    fields: [textField("first", model.view.first ?? "Text to translate", { hint: "Type or paste a text" })],
    action: "Translate",
    async run([text], signal, show) {
      const [{ prediction, notices = [] }] = await backend.predict([[text]], { signal });
      const source = new Passage(text);
      const target = new Passage(prediction, { className: "answer large" });
      const translation = pane("Translation", target);
      if (notices.some(({ code }) => code === "length"))
        target.node.after(element("span", { className: "ending cut" }, "…"));
      if (!prediction.trim()) notices.push({ message: "The model ended without writing anything." });
      show({
        content: [translation, pane("Original", source)],
        notices,
        attention: prediction.trim() && { request: { text, answer: prediction }, passages: [source, target] },
      });
    },
  });
}
