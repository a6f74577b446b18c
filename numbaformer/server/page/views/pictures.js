import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { element } from "../dom.js";
import { Failure } from "../failure.js";
import { fileField } from "../fields.js";
import { aside, bar, bars, picture } from "../parts.js";
import { say } from "../words.js";

export const about = "Puts pictures in order, by how like the first one they are.";

const dot = (a, b) => a.reduce((total, value, i) => total + value * b[i], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

export function build(model) {
  return asking(model, {
    fields: [fileField("Two pictures or more", model.files, { multiple: true })],
    action: "Compare",
    async run([files], signal, show) {
      if (files.length < 2) throw new Failure("one_file");
      const [first, ...others] = await backend.predict(files, { signal });
      const scored = others.map(({ prediction }, i) => ({
        file: files[1 + i],
        score: cosine(first.prediction, prediction),
      }));
      scored.sort((a, b) => b.score - a.score);
      const items = scored.map(({ file, score }, place) =>
        bar([picture(file), file.name], score, { value: score.toFixed(2), isChosen: place === 0 }),
      );
      const query = element(
        "div",
        { className: "named" },
        element("h3", {}, say("Compared with {name}", { name: files[0].name })),
        picture(files[0]),
      );
      show({
        content: [
          query,
          bars(items, "ranked"),
          aside("Similarity: 1 means that the model sees no difference."),
        ],
      });
    },
  });
}
