// Asks the back end for its model, and shows the view that the model's task declares.
import { clearFailure, remedies, showFailure } from "./alerts.js";
import * as backend from "./backend.js";
import { $, button, element } from "./dom.js";
import { Failure } from "./failure.js";
import { offerPreferences } from "./preferences.js";
import { named, say } from "./words.js";
import { stop } from "./work.js";

async function connect() {
  clearFailure();
  showProgress({});
  try {
    const model = await backend.describe({ signal: new AbortController().signal, onProgress: showProgress });
    const views = await Promise.all([model.view.result, model.view.also].filter(Boolean).map(loadView));
    introduce(model);
    show(views[0], views, model);
  } catch (error) {
    showFailure(error, connect);
  }
  $("loading").hidden = true;
}

/** A browser remembers that a module failed to load, until the page is loaded again. */
function loadView(name) {
  return import(`./views/${name}.js`).catch((error) => {
    throw new Failure("page", error.message);
  });
}

function showProgress({ loaded, total }) {
  const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
  const bar = named(element("progress"), "Loading");
  let words = say(total ? "Starting the model…" : "Loading…");
  if (loaded < total) {
    words = say("Loading the model: {loaded} of {total} MB", {
      loaded: megabytes(loaded),
      total: megabytes(total),
    });
    bar.value = loaded / total;
  }
  $("loading").replaceChildren(element("p", {}, words), bar);
  $("loading").hidden = false;
}

function introduce(model) {
  document.title = model.id;
  const nameStart = model.id.lastIndexOf("/") + 1;
  $("name").replaceChildren(
    element("span", { className: "owner" }, model.id.slice(0, nameStart)),
    model.id.slice(nameStart),
  );

  const facts = [
    model.local
      ? say("numbaformer runs this model in your browser. What you enter never leaves it.")
      : say("Served by numbaformer."),
  ];
  if (!model.files) {
    const most = model.max_length.toLocaleString("en");
    facts.push(
      " ",
      say("The model reads up to {most} tokens at a time. A token is a word, or a part of one.", { most }),
    );
  }
  $("facts").replaceChildren(...facts);
}

/** A model with several views gets a tab for each. */
function show(view, views, model) {
  stop();
  clearFailure();
  const tab = (each) =>
    button(say(each.tab ?? each.about), () => show(each, views, model), { ariaPressed: each === view });
  const tabs = views.length > 1 && element("div", { className: "tabs" }, views.map(tab));
  const built = view.build(model);
  $("about").replaceChildren(say(view.about));
  $("view").replaceChildren(...[tabs, built].filter(Boolean));
  document.querySelector("#first, #file").focus({ preventScroll: true });
}

remedies.changed = { name: "Switch to it", act: connect };
remedies.page = { name: "Reload", act: () => location.reload() };
offerPreferences();
connect();
