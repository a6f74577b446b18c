import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element } from "../dom.js";
import { textField } from "../fields.js";
import { bar, bars, pane } from "../parts.js";
import { Passage } from "../passage.js";
import { say } from "../words.js";

export const about = "Marks the names and other entities in a text.";

const HUES = [215, 150, 320, 265, 185, 95, 355]; // none is the orange of attention
const types = []; // in the order of their first sight, so that each keeps its colour

function coloured(node, type) {
  if (!types.includes(type)) types.push(type);
  node.style.setProperty("--hue", HUES[types.indexOf(type) % HUES.length]);
  node.dataset.type = type;
  return node;
}

const badge = (type) => coloured(element("small", { className: "type" }, type), type);

export function build(model) {
  return asking(model, {
    fields: [textField("first", model.view.first ?? "Text", { hint: "Type or paste a text" })],
    action: "Find entities",
    async run([text], signal, show) {
      const [{ prediction: entities, notices = [] }] = await backend.predict([[text]], { signal });
      const marks = entities.map(({ start, end, type }) => ({
        start,
        end,
        wrap: (nodes) => coloured(element("mark", {}, nodes, badge(type)), type),
      }));
      const passage = new Passage(text, { marks, className: "roomy" });
      const listed = entities.map((each) => bar([each.text, badge(each.type)], each.confidence));
      const list =
        listed.length &&
        element("details", {}, element("summary", {}, say("How sure it is of each")), bars(listed));
      show({
        content: [pane("Text", passage), list],
        notices: entities.length
          ? notices
          : [{ message: "The model found no entity in this text." }, ...notices],
        attention: { request: { text }, passages: [passage] },
      });
    },
  });
}
