// A conversation laid out by the checkpoint's template. A message stays text, whatever tokens it spells.

import { Template } from "../vendor/jinja/jinja.js";
import { Refusal } from "./refusal.js";
import { escaped } from "./text.js";

const BREAK = "\ud800"; // no text holds it; it keeps a control token that a message spells from being one
const BREAKS = /\ud800/gu;

export class ChatLayout {
  /** `samples` are conversations, with the ids that Python gave them. */
  constructor(tokenizer, { template, variables, samples }) {
    Object.assign(this, { tokenizer, variables, template: new Template(template) });
    const names = Object.keys(tokenizer.specialTokens).sort((a, b) => b.length - a.length);
    this.control = new RegExp(`(${names.map(escaped).join("|") || "(?!)"})`, "gu");
    for (const [messages, ids] of samples) {
      if (String(this.prompt(messages)) !== String(ids)) {
        throw new Error("This browser lays out a conversation in another way than the model expects.");
      }
    }
  }

  /** The ids up to where the next answer starts. */
  prompt(messages) {
    const text = this.render(messages);
    if (text.search(BREAKS) < 0) return this.tokenizer.encodeWithControlTokens(text);
    return text.split(this.control).flatMap((part, place) => {
      return place % 2 ? this.tokenizer.specialTokens[part] : this.tokenizer.encode(part.replace(BREAKS, ""));
    });
  }

  render(given) {
    const guarded = (text) => text.replace(this.control, (token) => [...token].join(BREAK));
    const messages = given.map(({ role, content }) => ({ role, content: guarded(content) }));
    try {
      return this.template.render({ tools: null, documents: null, ...this.variables, messages, add_generation_prompt: true });
    } catch (error) {
      throw new Refusal("refused", `The model's chat template cannot be used: ${error.message}`);
    }
  }
}
