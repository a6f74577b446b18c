// The panel under a result: it chooses a kind, a layer and a head, and fetches that map of attention.
import { clearFailure, showFailure } from "./alerts.js";
import * as backend from "./backend.js";
import { button, element } from "./dom.js";
import { Highlights } from "./highlights.js";
import { percent, say, translate, worded } from "./words.js";

const KINDS = { cross: "Output to input", encoder: "Within the input", decoder: "Within the output" };
const AS_IT_READS =
  "Point at a word to see what the model attends to as it reads it. A click or a tap holds it.";
const AS_IT_WROTE =
  "Point at a word that the model wrote to see what it attended to. A click or a tap holds it.";

const option = (value, words) => worded(new Option("", value), "text", () => translate(words));
const counted = (count) => Array.from({ length: count }, (_, i) => new Option(i + 1));

let latest; // the page has one panel, so a new view's ends the work of the one before

export class AttentionPanel {
  #choice = {}; // the visitor's kind, layer and head, which outlast a result
  #source; // the request, and the passages that its places are in
  #map; // the one that is drawn
  #loading; // an AbortController
  #highlights = new Highlights((found) => this.#summarise(found));
  #summary = element("p", { id: "summary", role: "status" });
  #switch = element("input", {
    id: "attend",
    type: "checkbox",
    checked: true,
    onchange: () => this.show(this.#source),
  });
  #menus = {};
  #choices;

  constructor(model) {
    latest?.show(null);
    latest = this;
    this.isOffered = model.attention;
    const menu = (id, name) => {
      this.#menus[id] = element("select", { id, onchange: () => this.#choose(id) });
      return element("label", {}, say(name), this.#menus[id]);
    };
    const depth = element("div", { className: "depth" }, menu("layer", "Layer"), menu("head", "Head"));
    this.#choices = element("div", { className: "choices" }, menu("kind", "Kind"), depth);
    const title = element("label", { className: "title" }, this.#switch, say("Attention"));
    this.node = element(
      "div",
      { id: "attention", hidden: true },
      element("div", { className: "controls" }, title, this.#choices),
      this.#summary,
    );
  }

  /** For a new result. With no `source` the panel goes. */
  show(source) {
    this.#loading?.abort();
    this.#highlights.clear();
    this.#source = source;
    this.#map = null;
    this.node.hidden = !source || !this.isOffered;
    this.node.ariaBusy = false;
    this.#choices.hidden = !this.#switch.checked || !this.#menus.layer.length;
    this.#summary.replaceChildren();
    if (!this.node.hidden && this.#switch.checked) this.#load(this.#choice);
  }

  #choose(id) {
    const { value } = this.#menus[id];
    const choice = { ...this.#choice, [id]: id === "kind" ? value : Number(value) || undefined };
    // A decoder may have fewer layers than its encoder.
    if (id === "kind" && choice.layer > this.#map?.layer_counts[value]) delete choice.layer;
    clearFailure();
    this.#load(choice, true);
  }

  async #load(choice, wasAsked = false) {
    this.#loading?.abort();
    const { signal } = (this.#loading = new AbortController());
    this.node.ariaBusy = true;
    this.#highlights.pause();
    this.#summary.replaceChildren(element("span", { className: "working" }, say("Working…")));
    try {
      this.#map = await backend.attention({ ...this.#source.request, ...choice }, { signal });
      this.#choice = choice;
      this.node.hidden = !this.#map;
      this.#draw();
    } catch (error) {
      if (signal.aborted) return;
      this.#draw(); // the menus go back to the map that is still shown
      this.#explain(error, choice, wasAsked);
    }
    this.node.ariaBusy = false;
  }

  /** The result stands, so there is an alert only if the visitor asked for another map. */
  #explain(error, choice, wasAsked) {
    const retry = () => {
      clearFailure();
      this.#load(choice, true);
    };
    const note = (...parts) => this.#summary.replaceChildren(...parts);
    if (error.kind === "too_long") note(say("This text is too long to draw its attention."));
    else if (error.kind === "refused")
      note(say("There is no attention to draw: {reason}", { reason: error.message }));
    else if (!wasAsked)
      note(say("The attention could not be fetched."), " ", button(say("Try again"), retry));
    else showFailure(error, retry);
  }

  #draw() {
    const map = this.#map;
    this.#choices.hidden = !map;
    if (!map) return this.#summary.replaceChildren();
    const { kind, layer, head } = this.#menus;
    const kinds = Object.keys(KINDS).filter((each) => map.kinds.includes(each));
    kind.replaceChildren(...kinds.map((each) => option(each, KINDS[each])));
    layer.replaceChildren(...counted(map.layers));
    head.replaceChildren(option("", "All"), ...counted(map.heads));
    kind.value = map.kind;
    layer.value = map.layer;
    head.value = this.#choice.head ?? "";
    kind.parentNode.hidden = map.kinds.length === 1;
    this.#highlights.draw(map, this.#source.passages);
  }

  /** `found` is a token, the tokens that it attends to most, and the share of those that are not shown. */
  #summarise(found) {
    if (!found)
      return this.#summary.replaceChildren(say(this.#map.kind === "encoder" ? AS_IT_READS : AS_IT_WROTE));
    const share = (name, weight) =>
      element("span", { className: "share" }, name, " ", element("small", {}, percent(weight)));
    const parts = [element("bdi", { className: "subject" }, found.token.text), say("attends to")];
    parts.push(...found.strongest.map(({ token, weight }) => share(element("bdi", {}, token.text), weight)));
    const hidden = worded(say("hidden tokens"), "title", () =>
      translate("Line breaks, and the marks that the model gets round your text"),
    );
    if (found.unshown >= 0.005) parts.push(share(hidden, found.unshown));
    this.#summary.replaceChildren(...parts.flatMap((part) => [part, " "]));
  }
}
