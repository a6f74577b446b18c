// The box that tells of a failure, and the form that asks for the API key.
import * as backend from "./backend.js";
import { $, button, element } from "./dom.js";
import { Failure, WORDING } from "./failure.js";
import { say } from "./words.js";

const PASSING = ["unreachable", "busy", "load", "fault"]; // the same request may work a moment later

/** A view puts this where its visitor will be looking. */
export const failureBox = $("failure");

/** For a kind of failure, the name and the action of a button that mends it. */
export const remedies = {};

export const clearFailure = () => failureBox.replaceChildren();

/** `retry` does again what failed. */
export function showFailure(error, retry) {
  const failure = error instanceof Failure ? error : new Failure("fault", error.message);
  if (failure.kind === "key") return askForKey(failure.values.given, retry);

  const [happened, advice] = WORDING[failure.kind];
  const remedy = PASSING.includes(failure.kind) ? { name: "Try again", act: retry } : remedies[failure.kind];
  failureBox.replaceChildren(
    element(
      "div",
      { className: "alert" },
      element("p", {}, element("strong", {}, say(happened, failure.values)), " ", say(advice)),
      failure.message && element("p", { className: "detail", lang: "en" }, failure.message),
      remedy && button(say(remedy.name), () => remedy.act()),
    ),
  );
  failureBox.scrollIntoView({ block: "nearest" });
}

/** The first time is no error, and does not look like one. */
function askForKey(wrongKey, retry) {
  const key = element("input", {
    id: "key",
    type: "password",
    autocomplete: "off",
    required: true,
    value: wrongKey,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    backend.setKey(key.value.trim());
    retry();
  };
  const [happened, advice] = wrongKey
    ? WORDING.key
    : ["This server asks for a key.", "Whoever started it can give you one."];
  failureBox.replaceChildren(
    element(
      "form",
      { className: wrongKey ? "alert" : "alert neutral", onsubmit },
      element("p", {}, element("strong", {}, say(happened)), " ", say(advice)),
      element("label", { className: "field" }, say("API key"), key),
      element("button", { className: "primary" }, say("Connect")),
    ),
  );
  key.focus();
  key.select();
}
