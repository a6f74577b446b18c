// The boxes that a visitor fills. Each has a `node` to show, and a `read` that gives its value or fails.
import { element } from "./dom.js";
import { Failure } from "./failure.js";
import { say, translate, worded } from "./words.js";

const drafts = new Map(); // by a box's id, so that what is typed outlasts a change of view or of model

export function textField(id, name, { hint = "", rows = 5, isOptional = false } = {}) {
  const box = element("textarea", { id, rows, dir: "auto", value: drafts.get(id) ?? "" });
  box.oninput = () => drafts.set(id, box.value);
  box.style.setProperty("--rows", rows);
  worded(box, "placeholder", () => translate(hint));
  return {
    box,
    node: element("label", { className: "field" }, say(name), box),
    read() {
      if (box.value.trim()) return box.value;
      if (isOptional) return "";
      box.focus();
      throw new Failure("blank", "", { field: () => translate(name) });
    },
    set(text) {
      box.value = text;
      drafts.set(id, text);
    },
  };
}

/** It gives a list of files, and submits its form as soon as they are chosen, dropped or pasted. */
export function fileField(name, suffixes, { multiple = false } = {}) {
  const box = element("input", { id: "file", type: "file", accept: suffixes.join(), multiple });
  const chosen = element("span", { className: "chosen-files" });
  let files = []; // kept here, since a browser empties the box when its dialog is cancelled
  const choose = (given) => {
    if (!given.length) return;
    files = [...given].slice(0, multiple ? undefined : 1);
    chosen.textContent = files.map((file) => file.name).join(", ");
    box.form.requestSubmit();
  };
  box.onchange = () => choose(box.files);
  document.onpaste = (event) => box.isConnected && choose(event.clipboardData.files);

  const invitation = element(
    "strong",
    {},
    say(multiple ? "Choose files, or drop them here" : "Choose a file, or drop it here"),
  );
  return {
    node: element(
      "label",
      { className: "field" },
      say(name),
      element("span", { className: "drop" }, box, invitation, chosen),
    ),
    read() {
      if (files.length) return files;
      box.focus();
      throw new Failure("no_file");
    },
  };
}

/** One example of whatever the model takes: a file, or a list of one text or two. */
export function exampleField({ files, texts, view }) {
  if (files) {
    const field = fileField(view.first ?? "File", files);
    return { node: field.node, read: () => field.read()[0] };
  }
  const isPair = !texts.includes(1) || (texts.includes(2) && Boolean(view.second));
  const first = textField("first", view.first ?? (isPair ? "First text" : "Text"), {
    hint: "Type or paste a text",
    rows: isPair ? 3 : 5,
  });
  if (!texts.includes(2)) return { node: first.node, read: () => [first.read()] };

  const second = textField("second", view.second ?? "Second text", { rows: 3, isOptional: !isPair });
  if (isPair)
    return { node: element("div", {}, first.node, second.node), read: () => [first.read(), second.read()] };

  // A published checkpoint does not say whether it reads one text or two.
  const more = element(
    "details",
    {},
    element("summary", {}, say("Add a second text, if this model compares two")),
    second.node,
  );
  return {
    node: element("div", {}, first.node, more),
    read: () => [first.read(), more.open && second.read()].filter(Boolean),
  };
}
