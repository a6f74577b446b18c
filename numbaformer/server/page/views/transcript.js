import { asking } from "../asking.js";
import * as backend from "../backend.js";
import { button, element } from "../dom.js";
import { fileField } from "../fields.js";
import { language, say, translate, worded } from "../words.js";

export const about = "Writes down what is said in a recording.";

function clock(seconds) {
  const time = new Date(1000 * seconds).toISOString().slice(11, 19);
  return time.replace(/^00:0?/, "");
}

function languageField() {
  const box = worded(element("input", { id: "spoken" }), "placeholder", () =>
    translate("Found by the model, or a code such as en or zh"),
  );
  return {
    node: element("label", { className: "field" }, say("Language"), box),
    read: () => box.value.trim(),
  };
}

function heard(code) {
  const name = () => new Intl.DisplayNames([language()], { type: "language" }).of(code);
  return element("p", { className: "aside" }, say("Language: {name}", { name }));
}

export function build(model) {
  const player = element("audio", { controls: true });
  player.onerror = () => (player.hidden = true); // the server reads more formats than a browser plays
  const playFrom = (seconds) => {
    player.currentTime = seconds;
    player.play().catch(() => {});
  };
  const line = ({ start, text }) =>
    element(
      "li",
      {},
      button(clock(start), () => playFrom(start)),
      element("span", { dir: "auto" }, text),
    );

  return asking(model, {
    fields: [fileField(model.view.first ?? "Recording", model.files), languageField()],
    action: "Transcribe",
    async run([[file], spoken], signal, show) {
      const [result] = await backend.predict([file], { signal, options: spoken ? { language: spoken } : {} });
      URL.revokeObjectURL(player.src);
      Object.assign(player, { src: URL.createObjectURL(file), hidden: false });
      const notices = result.notices ?? [];
      if (!result.prediction) notices.push({ message: "The model heard no speech." });
      const segments = element("ol", { className: "segments" }, result.segments.map(line));
      show({ content: [player, segments, result.language && heard(result.language)], notices });
    },
  });
}
