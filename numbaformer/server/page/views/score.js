import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { exampleField } from "../fields.js";
import { aside, headline, withExample } from "../parts.js";

export const tab = "One score";
export const about = "Gives its input a score.";

export function build(model) {
  return asking(model, {
    fields: [exampleField(model)],
    action: "Score",
    async run([example], signal, show) {
      const [{ prediction, notices }] = await backend.predict([example], { signal });
      const digits =
        Math.abs(prediction) < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 };
      const score = headline(prediction.toLocaleString("en", digits));
      show({
        ...withExample(
          [score, aside("It is on the scale of the scores that the model learned from.")],
          example,
          model.view,
        ),
        notices,
      });
    },
  });
}
