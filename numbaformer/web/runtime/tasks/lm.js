// A language model continues a text, or answers a conversation.

import { Refusal } from "../refusal.js";
import { Rows } from "../rows.js";
import { Request, search } from "../search.js";
import { Task, withNotices } from "../task.js";
import { Detokenizer } from "../tokenizer.js";

export default class LanguageModel extends Task {
  async start() {
    this.rows = new Rows(this.graphs.model); // whose cache lasts from one turn to the next
    if (this.chat) {
      const { ChatLayout } = await import("../chat.js");
      this.layout = new ChatLayout(this.tokenizer, this.chat);
    }
  }

  /** `given` is a text, or a list of messages. Yields {text} for each piece, and then any {notices}. */
  async *write(given) {
    const isChat = typeof given !== "string";
    const said = this.checkedText(isChat ? given.map(({ content }) => content).join("\n") : given, this.mostCharacters);
    const prompt = isChat ? this.chatPrompt(given) : this.barePrompt(given);
    if (prompt.length >= this.maxLength) throw this.tooLong(prompt.length);

    const request = new Request(prompt, this.limitFor(prompt, isChat), this.rules, this.maxLength);
    const detokenizer = new Detokenizer(this.tokenizer, prompt);
    for await (const token of search(this.rows, request)) {
      const text = detokenizer.add(token);
      if (text) yield { text };
    }
    const codes = { unknown_text: this.isUnknown(said, prompt), context: request.forgotten > 0, length: request.wasCut };
    yield withNotices({ text: detokenizer.rest() }, codes);
  }

  /** It keeps its white space, and no special token closes it. */
  barePrompt(text) {
    const { ids, starts } = this.tokenizer.addSpecialTokens([]);
    const prompt = [...ids.slice(0, starts[0]), ...this.tokenizer.encode(text)];
    if (prompt.length) return prompt;
    return this.rules.ends.length ? this.rules.ends.slice(0, 1) : this.tokenizer.encode("\n");
  }

  chatPrompt(messages) {
    if (!this.layout) throw new Refusal("refused", "This model has no chat template: give it the start of a text.");
    return this.layout.prompt(messages);
  }

  limitFor(prompt, isChat) {
    const answer = Math.min(this.answerTokens, Math.max(this.newTokens, this.maxLength - prompt.length));
    const usual = Math.min(isChat ? answer : this.newTokens, (this.mostInAll ?? Infinity) - prompt.length);
    return this.maxNewTokens ?? Math.max(usual, this.rules.min_new_tokens, 1);
  }
}
