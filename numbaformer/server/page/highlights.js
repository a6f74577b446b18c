// A map of attention, drawn on the passages themselves, and the ways to point at their tokens.
import { isComposing, reveal } from "./dom.js";
import { named } from "./words.js";

const LISTED = 3; // of the tokens that are attended to most

/**
 * The map's tokens in reading order, each with its `rows` and its `columns` in the weights.
 * Those that share characters, as the bytes of one Chinese character do, become one.
 */
function tokensOf(map) {
  const placed = (places, side) => places.flatMap((place, index) => (place ? [{ place, side, index }] : []));
  const entries = [...placed(map.query_places, "rows"), ...placed(map.key_places, "columns")];
  entries.sort((a, b) => a.place[0] - b.place[0] || a.place[1] - b.place[1]);
  const tokens = [];
  for (const { place, side, index } of entries) {
    const [passage, start, end] = place;
    const last = tokens.at(-1);
    if (last?.passage === passage && start < last.end) last.end = Math.max(last.end, end);
    else tokens.push({ passage, start, end, rows: [], columns: [] });
    tokens.at(-1)[side].push(index);
  }
  return tokens;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const isSame = (a, b) => a.passage === b?.passage && a.start === b.start && a.text === b.text;

/** The token on the next line that is nearest to this one. `step` is 1 for down, and -1 for up. */
function acrossLines(tokens, token, step) {
  const box = (each) => each.nodes[0].getBoundingClientRect();
  const from = box(token);
  const at = tokens.indexOf(token);
  const ahead = step > 0 ? tokens.slice(at + 1) : tokens.slice(0, at).reverse();
  const isLevel = (a, b) => Math.abs(a.top - b.top) < a.height / 2;
  const first = ahead.find((each) => !isLevel(box(each), from));
  if (!first) return token;
  const distance = (each) => Math.abs(box(each).left - from.left);
  return ahead.filter((each) => isLevel(box(each), box(first))).sort((a, b) => distance(a) - distance(b))[0];
}

export class Highlights {
  #weights = null; // while a map is drawn
  #passages = [];
  #tokens = [];
  #pointed = null; // it outlasts a map, and is found again in the next
  #isHeld = false; // by a click, a tap or a key, so that the mouse can cross other tokens on its way to a menu
  #listeners = new AbortController();

  constructor(onPoint) {
    this.onPoint = onPoint;
  }

  draw(map, passages) {
    this.#listeners.abort();
    this.#listeners = new AbortController();
    this.#weights = map.weights;
    this.#passages = passages;
    this.#tokens = tokensOf(map);
    for (const [index, passage] of passages.entries()) {
      const own = this.#tokens.filter((token) => token.passage === index);
      passage.node.ariaLive = "off"; // or a screen reader would read it all again
      passage.cut(own);
      this.#listen(
        passage.node,
        own.filter((token) => token.rows.length),
      );
    }
    const release = (event) => event.key === "Escape" && !isComposing(event) && this.#point(null, false);
    addEventListener("keydown", release, { signal: this.#listeners.signal });
    this.#paint();
  }

  /** While another map is on its way, nothing is lit. */
  pause() {
    this.#weights = null;
    for (const node of this.#tokens.flatMap((token) => token.nodes)) node.style.removeProperty("--weight");
  }

  clear() {
    this.#listeners.abort();
    for (const passage of this.#passages) {
      passage.cut([]);
      this.#listen(passage.node, []);
    }
    this.#weights = null;
    this.#passages = [];
    this.#tokens = [];
  }

  get #pointable() {
    return this.#tokens.filter((token) => token.rows.length);
  }

  get #current() {
    return this.#pointable.find((token) => isSame(token, this.#pointed));
  }

  /** A passage is one stop of the Tab key. It keeps the focus while its tokens are drawn anew. */
  #listen(node, tokens) {
    if (!tokens.length) {
      for (const name of ["tabindex", "role", "aria-label", "aria-describedby", "data-words"])
        node.removeAttribute(name);
      return;
    }
    Object.assign(named(node, "Text with attention. The arrow keys move among its words."), {
      tabIndex: 0,
      role: "group",
    });
    node.setAttribute("aria-describedby", "summary");
    for (const each of tokens.flatMap((token) => token.nodes)) each.classList.add("pointable");

    const on = (type, listener) => node.addEventListener(type, listener, { signal: this.#listeners.signal });
    const under = (event) => tokens.find((token) => token.nodes.includes(event.target));
    on("pointermove", (event) => {
      const token = under(event);
      const isFree = !(this.#isHeld && this.#current);
      if (token && token !== this.#current && isFree && event.pointerType !== "touch")
        this.#point(token, false);
    });
    on("click", (event) => {
      const token = under(event);
      if (token) this.#point(token, !(this.#isHeld && token === this.#current));
    });
    on("focus", () => {
      if (node.matches(":focus-visible") && !tokens.includes(this.#current)) this.#point(tokens[0], true);
    });
    on("keydown", (event) => this.#move(event, tokens));
  }

  #move(event, own) {
    const all = this.#pointable;
    const token = this.#current ?? own[0];
    const forwards = getComputedStyle(event.currentTarget).direction === "rtl" ? -1 : 1;
    const moves = {
      ArrowRight: () => all[all.indexOf(token) + forwards],
      ArrowLeft: () => all[all.indexOf(token) - forwards],
      ArrowDown: () => acrossLines(all, token, 1),
      ArrowUp: () => acrossLines(all, token, -1),
      Home: () => own[0],
      End: () => own.at(-1),
    };
    if (!Object.hasOwn(moves, event.key) || event.altKey) return;
    event.preventDefault();
    const next = moves[event.key]() ?? token;
    this.#point(next, true);
    this.#passages[next.passage].node.focus({ preventScroll: true });
    next.nodes[0].scrollIntoView({ block: "nearest" });
  }

  #point(token, isHeld) {
    this.#pointed = token;
    this.#isHeld = isHeld;
    this.#paint();
  }

  #paint() {
    const pointed = this.#current;
    for (const token of this.#tokens) {
      for (const node of token.nodes) {
        node.classList.toggle("pointed", token === pointed);
        node.classList.toggle("held", token === pointed && this.#isHeld);
        node.style.removeProperty("--weight");
      }
    }
    if (!this.#weights) return;
    if (!pointed) return this.onPoint(null);

    // A token of several rows gets their mean, and one of several columns their sum.
    const rows = pointed.rows.map((row) => this.#weights[row]);
    const weightOf = (token) =>
      sum(rows.flatMap((row) => token.columns.map((column) => row[column]))) / rows.length;
    const attended = this.#tokens
      .map((token) => ({ token, weight: weightOf(token) }))
      .filter(({ weight }) => weight > 0);
    attended.sort((a, b) => b.weight - a.weight);
    for (const { token, weight } of attended) {
      for (const node of token.nodes)
        node.style.setProperty("--weight", (weight / attended[0].weight).toFixed(3));
    }
    this.#bringIntoView(attended[0]?.token, pointed);
    const unshown = sum(rows.map(sum)) / rows.length - sum(attended.map(({ weight }) => weight));
    this.onPoint({
      token: pointed,
      strongest: attended.slice(0, LISTED).filter(({ weight }, place) => !place || weight >= 0.005),
      unshown,
    });
  }

  /** The pane that is pointed at never moves, nor does the page under a mouse that is passing. */
  #bringIntoView(strongest, pointed) {
    const pane = strongest?.nodes[0].closest(".pane");
    if (!pane || pane.contains(pointed.nodes[0])) return;
    reveal(strongest.nodes[0], pane);
    if (!this.#isHeld) return;
    pane.scrollIntoView({ block: "nearest" });
    pointed.nodes[0].scrollIntoView({ block: "nearest" });
  }
}
