// A text as it is shown in a result: with any marks, and cut into tokens once its attention is known.
import { element } from "./dom.js";

/** A small model may write a screenful of blank lines, of which one is shown. */
function withoutGaps(text) {
  return text
    .split(/(\n{3,})/)
    .flatMap((part, i) => (i % 2 ? ["\n\n", element("span", { hidden: true }, part.slice(2))] : part));
}

export class Passage {
  /** A mark has a `start` and an `end` in code points, a `wrap` for its nodes, and perhaps another `text`. */
  constructor(text, { marks = [], className = "" } = {}) {
    this.text = text;
    this.marks = marks;
    this.node = element("span", { className: `passage ${className}`, dir: "auto" });
    this.cut([]);
  }

  append(text) {
    this.text += text;
    if (this.text.endsWith("\n\n\n")) this.cut([]);
    else this.node.append(text);
  }

  /**
   * Draws it anew. Each token has a `start` and an `end`, and gets its `text` and its `nodes`.
   * It has two of those if it lies across the edge of a mark.
   */
  cut(tokens) {
    const characters = Array.from(this.text);
    const tokenAt = [];
    for (const token of tokens) {
      Object.assign(token, { nodes: [], text: characters.slice(token.start, token.end).join("") });
      for (let i = token.start; i < token.end; i++) tokenAt[i] = token;
    }

    const draw = (start, end, otherText) => {
      const nodes = [];
      for (let from = start, to = start; from < end; from = to) {
        const token = tokenAt[from];
        while (to < end && tokenAt[to] === token) to++;
        const text = otherText ?? characters.slice(from, to).join("");
        if (!token) {
          nodes.push(...withoutGaps(text));
          continue;
        }
        const node = element("span", { className: "token" }, text);
        token.nodes.push(node);
        nodes.push(node);
      }
      return nodes;
    };

    const parts = [];
    let done = 0;
    for (const { start, end, wrap, text } of this.marks) {
      parts.push(...draw(done, start), wrap(draw(start, end, text)));
      done = end;
    }
    this.node.replaceChildren(...parts, ...draw(done, characters.length));
  }
}
