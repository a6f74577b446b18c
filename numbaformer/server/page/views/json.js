// For a task that declares no view: whatever its result holds.
import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element } from "../dom.js";
import { exampleField } from "../fields.js";
import { headline, sureness, withExample } from "../parts.js";

export const about = "Give the model an input, and see what it predicts.";

const SHORT = 60; // characters

function spelled(value) {
  if (typeof value === "string") return value;
  const inOneLine = JSON.stringify(value ?? null);
  return inOneLine.length > SHORT ? JSON.stringify(value, null, 2) : inOneLine;
}

export function build(model) {
  return asking(model, {
    fields: [exampleField(model)],
    action: "Run",
    async run([example], signal, show) {
      const [{ prediction, confidence, notices, ...details }] = await backend.predict([example], { signal });
      const isShort = spelled(prediction).length <= SHORT;
      const rows = Object.entries(isShort ? details : { prediction, confidence, ...details })
        .filter(([, value]) => value !== undefined)
        .flatMap(([name, value]) => [
          element("dt", {}, name),
          element("dd", { dir: "auto" }, spelled(value)),
        ]);
      const top = isShort && headline(spelled(prediction), confidence !== undefined && sureness(confidence));
      show({ ...withExample([top, rows.length && element("dl", {}, rows)], example, model.view), notices });
    },
  });
}
