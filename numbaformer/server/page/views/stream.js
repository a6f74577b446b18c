import { asking } from "../asking.js";
import { button, element } from "../dom.js";
import { textField } from "../fields.js";
import { Passage } from "../passage.js";
import { say } from "../words.js";
import { Answer } from "../writing.js";

export const about = "Continues a text that you begin.";

export function build(model) {
  const field = textField("first", model.view.first ?? "The start of a text", { hint: "Once upon a time" });
  return asking(model, {
    fields: [field],
    action: "Continue",
    async run([text], signal, show) {
      const prompt = new Passage(text, { className: "prompt" });
      const answer = new Answer();
      const flow = element(
        "p",
        { className: "pane flow", dir: "auto" },
        prompt.node,
        answer.passage.node,
        answer.ending,
      );
      const content = [flow, answer.notes];
      await answer.write(text, signal, () => {
        if (!flow.isConnected) show({ content }); // the last result stays until this one has begun
        flow.scrollTop = flow.scrollHeight;
      });
      if (!flow.isConnected && !answer.passage.text) return show({ content });
      if (!flow.isConnected) return; // a later run has taken its place

      // What was typed meanwhile is never replaced.
      const goOn = () => {
        field.set(text + answer.passage.text);
        field.box.form.requestSubmit();
      };
      const more = button(say("Keep going"), goOn, { id: "more", hidden: field.box.value !== text });
      field.box.addEventListener("input", () => (more.hidden = true), { once: true });
      const attention = { request: { text, ...answer.written }, passages: [prompt, answer.passage] };
      show({ content: [...content, more], attention });
      flow.scrollTop = flow.scrollHeight;
    },
  });
}
