// Whatever a user or a model wrote enters the page as a text node, and never as markup.

export const $ = (id) => document.getElementById(id);

/** A child may be a list of children. One that is false or null is left out. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export const button = (name, onclick, properties) =>
  element("button", { type: "button", onclick, ...properties }, name);

/** Whether a key belongs to an input method. Safari ends the composition before it sends that Enter. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const isTouched = () => matchMedia("(pointer: coarse)").matches;

/** Scroll a pane, and nothing round it, until this child is in its view. */
export function reveal(child, pane) {
  const inner = child.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.bottom)
    pane.scrollTop += inner.top - outer.top - outer.height / 3;
}
