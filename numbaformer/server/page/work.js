// The one job that the page runs at a time, and the form that starts and stops it.
import { clearFailure, showFailure } from "./alerts.js";
import { $, button, element, isComposing, isTouched } from "./dom.js";
import { say } from "./words.js";

let running = null; // the job's AbortController

export const isWorking = () => running !== null;

export function stop() {
  running?.abort();
}

/** Runs `job(signal)` in place of any other job, and shows its failure. */
export async function work(job) {
  stop();
  clearFailure();
  const own = new AbortController();
  setRunning(own);
  try {
    await job(own.signal);
  } catch (error) {
    if (!own.signal.aborted) showFailure(error, () => work(job));
  }
  if (running === own) setRunning(null);
}

function setRunning(controller) {
  running = controller;
  document.querySelector("main").ariaBusy = isWorking();
  if (!isWorking() && document.activeElement === $("stop")) {
    const next = isTouched() ? $("run") : ($("first") ?? $("run")); // a box would bring up the keyboard
    next.focus({ preventScroll: true });
  }
  $("stop").hidden = !isWorking();
  $("working").replaceChildren(isWorking() ? say("Working…") : "");
}

/** `action` names its main button, and `others` are further buttons. */
export function form({ fields, action, submit, keys = "Ctrl+Enter", others = [] }) {
  const buttons = element(
    "div",
    { className: "actions" },
    element("button", { id: "run", className: "primary" }, say(action)),
    button([say("Stop"), element("kbd", { ariaHidden: true }, "Esc")], stop, { id: "stop", hidden: true }),
    element("span", { id: "working", className: "working", role: "status" }),
    element("span", { className: "keys" }, say("or {keys}", { keys })),
    element("span", { className: "others" }, others),
  );
  const made = element("form", { noValidate: true }, fields, buttons);
  made.onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  made.onkeydown = (event) => {
    if (event.key !== "Enter" || isComposing(event) || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    made.requestSubmit();
  };
  return made;
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event)) stop();
});
