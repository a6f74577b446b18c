// A text that arrives in pieces.
import * as backend from "./backend.js";
import { element } from "./dom.js";
import { noticeList } from "./parts.js";
import { Passage } from "./passage.js";

export class Answer {
  passage = new Passage("", { className: "answer" });
  // A caret, and later a mark if the text was cut.
  ending = element("span", { className: "ending writing", ariaHidden: true });
  notes = element("div");
  ids = [];

  /** What has arrived stays, whether it ends, is stopped or breaks off. `onText` is called after each piece. */
  async write(prompt, signal, onText) {
    let notices = [];
    try {
      for await (const piece of backend.write(prompt, { signal })) {
        signal.throwIfAborted();
        this.ids.push(...(piece.ids ?? []));
        notices = piece.notices ?? notices;
        if (!piece.text) continue;
        this.passage.append(piece.text);
        onText();
      }
      if (!this.passage.text.trim()) notices.push({ message: "The model ended without writing anything." });
      this.#end(
        notices,
        notices.some(({ code }) => code === "length"),
      );
    } catch (error) {
      this.#end([{ message: signal.aborted ? "You stopped it here." : "It broke off here." }], true);
      if (!signal.aborted || !this.passage.text) throw error;
    }
  }

  /** Its part of a request for attention. The ids are the very tokens that were written. */
  get written() {
    return { answer: this.passage.text, answer_ids: this.ids.length ? this.ids : undefined };
  }

  #end(notices, isCut) {
    this.ending.className = isCut ? "ending cut" : "ending";
    this.ending.textContent = isCut ? "…" : "";
    this.notes.replaceChildren(noticeList(notices));
  }
}
