// The page's own words. Each is written in English where it is used, and zh.js has its Chinese.
import { element } from "./dom.js";
import zh from "./zh.js";

const writers = new WeakMap(); // for an element with words: how to write each of its properties

export const language = () => document.documentElement.lang;

/** The values take the places of `{name}`. Words that zh.js lacks, such as a task's own, stay as they are. */
export function translate(words, values = {}) {
  const wording = language() !== "en" && Object.hasOwn(zh, words) ? zh[words] : words;
  return wording.replace(/\{(\w+)\}/g, (whole, name) => {
    const value = values[name] ?? whole;
    return typeof value === "function" ? value() : value; // which may itself depend on the language
  });
}

/** Sets a property to what `write` gives, now and whenever the language changes. */
export function worded(node, property, write) {
  writers.set(node, { ...writers.get(node), [property]: write });
  node.dataset.words = "";
  node[property] = write();
  return node;
}

export const say = (words, values) => worded(element("span"), "textContent", () => translate(words, values));
export const named = (node, words) => worded(node, "ariaLabel", () => translate(words));

/** It rewrites the page in place, so nothing that is typed or shown is lost. */
export function setLanguage(tag) {
  document.documentElement.lang = tag;
  for (const node of document.querySelectorAll("[data-words]")) {
    for (const [property, write] of Object.entries(writers.get(node))) node[property] = write();
  }
}

/** It never rounds to certainty. */
export function percent(share) {
  if (share > 0.999) return ">99.9%";
  if (share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(1)}%`;
}
