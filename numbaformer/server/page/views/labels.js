import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element } from "../dom.js";
import { exampleField } from "../fields.js";
import { aside, bar, bars, headline, sureness, withExample } from "../parts.js";
import { say } from "../words.js";

export const about = "Gives its input a label, and says how likely each label is.";

const SHOWN = 5; // labels, and any others that are chosen
const OUT_OF_SCOPE = "This is unlike what the model learned from, so perhaps none of its labels fits.";

export function build(model) {
  return asking(model, {
    fields: [exampleField(model)],
    action: "Classify",
    async run([example], signal, show) {
      const [result] = await backend.predict([example], { signal });
      const notices = [...(result.notices ?? [])];
      if (result.in_scope < 0.5) notices.push({ message: OUT_OF_SCOPE });
      show({ ...withExample([verdict(result), likelihoods(result)], example, model.view), notices });
    },
  });
}

function verdict({ prediction, confidence }) {
  if (!Array.isArray(prediction)) return headline(String(prediction), confidence && sureness(confidence));
  const chosen = prediction.length ? prediction.join(", ") : say("No label applies");
  return [
    headline(chosen),
    aside("Each label is a yes or a no of its own, so these need not add up to 100%."),
  ];
}

function likelihoods({ prediction, probabilities }) {
  const chosen = [prediction].flat().map(String);
  const sorted = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
  const all = sorted.map(([label, share]) => bar(label, share, { isChosen: chosen.includes(label) }));
  const count = Math.max(SHOWN, chosen.length);
  if (all.length <= count + 1) return bars(all);
  const summary = element("summary", {}, say("The other {count} labels", { count: all.length - count }));
  return [bars(all.slice(0, count)), element("details", {}, summary, bars(all.slice(count)))];
}
