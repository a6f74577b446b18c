// What several views show.
import { element } from "./dom.js";
import { Passage } from "./passage.js";
import { language, percent, say, translate, worded } from "./words.js";

const NOTICES = {
  truncated: "Only a part of the input was read.",
  length: "The text is unfinished: it stopped at the limit on its length.",
  context:
    "The text outgrew what the model can read at once, so its end was written without its start in view.",
  unknown_text: "The model's vocabulary cannot spell much of the input, so the result means little.",
};

/** A notice's own message says more than ours, but is in English. One with no code is in the page's words. */
export function noticeList(notices = []) {
  const item = ({ code, message }) => {
    const ours = NOTICES[code] ?? message;
    return worded(element("li"), "textContent", () =>
      language() === "en" ? (message ?? ours) : translate(ours),
    );
  };
  return element("ul", { className: "notices" }, notices.map(item));
}

/** The main answer, in large type. */
export const headline = (answer, remark) =>
  element(
    "p",
    { className: "headline" },
    element("strong", { dir: "auto" }, answer),
    remark && element("span", {}, remark),
  );

export const sureness = (confidence) => say("{share} sure", { share: percent(confidence) });
export const aside = (words) => element("p", { className: "aside" }, say(words));

/** `share` is how much of it is filled, from 0 to 1. */
export function bar(name, share, { value = percent(share), isChosen = false } = {}) {
  const track = element("span", { className: "track", ariaHidden: true });
  track.style.setProperty("--share", Math.max(0, Math.min(1, share)));
  const shown = [
    element("span", { className: "name", dir: "auto" }, name),
    element("span", { className: "value" }, value),
  ];
  return element("li", { className: isChosen ? "bar chosen" : "bar" }, shown, track);
}

export const bars = (items, className = "") => element("ol", { className: `bars ${className}` }, items);

/** A text under its name. A long one scrolls, so that two of them stay in view together. */
export const pane = (name, passage) =>
  element(
    "div",
    { className: "named" },
    element("h3", {}, say(name)),
    element("div", { className: "pane" }, passage.node),
  );

/** Nothing shows if the browser cannot draw this kind of file. */
export function picture(file) {
  const image = element("img", { className: "picture", src: URL.createObjectURL(file), alt: file.name });
  image.onload = () => URL.revokeObjectURL(image.src);
  image.onerror = () => image.remove();
  return image;
}

/** A result: what was `found`, what an `exampleField` gave, and the attention to draw on that. */
export function withExample(found, example, view) {
  if (example instanceof File) return { content: [picture(example), ...found] };
  const passages = example.map((text) => new Passage(text));
  const names = [view.first ?? (example.length === 2 ? "First text" : "Text"), view.second ?? "Second text"];
  return {
    content: [...found, passages.map((passage, i) => pane(names[i], passage))],
    attention: { request: { text: example }, passages },
  };
}
