import { clearFailure, failureBox, remedies } from "../alerts.js";
import { AttentionPanel } from "../attention.js";
import { button, element, isComposing, isTouched } from "../dom.js";
import { Failure } from "../failure.js";
import { textField } from "../fields.js";
import { Passage } from "../passage.js";
import { named, say } from "../words.js";
import { form, isWorking, stop, work } from "../work.js";
import { Answer } from "../writing.js";

export const about = "Holds a conversation. Its answers may be wrong.";

const SPEAKERS = { system: "Instructions", user: "You", assistant: "Model" };
const NEAR_THE_END = 80; // pixels. A visitor who has scrolled further up is reading, and is left there

let turns = []; // they outlast the view, for a server that comes back with another chat model

function turn(role, passage, ...after) {
  const said = element("div", { className: "said", dir: "auto" }, passage.node);
  const node = element(
    "div",
    { className: `turn ${role}` },
    element("h2", {}, say(SPEAKERS[role])),
    said,
    after,
  );
  return { role, passage, node };
}

export function build(model) {
  const message = textField("first", "Your message", { rows: 1, hint: "Write a message" });
  const instructions = textField("instructions", "Instructions", {
    rows: 2,
    isOptional: true,
    hint: "For example: Answer in one sentence.",
  });
  const welcome = element(
    "div",
    { className: "welcome" },
    element("p", {}, say("Say something to begin.")),
    element(
      "details",
      {},
      element("summary", {}, say("Give the model instructions first")),
      instructions.node,
    ),
  );
  const thread = named(
    element("div", { id: "result", className: "thread", role: "log", tabIndex: 0 }),
    "Conversation",
  );
  const panel = new AttentionPanel(model);

  function setTurns(given) {
    turns = given;
    thread.replaceChildren(...(turns.length ? turns.map(({ node }) => node) : [welcome]));
    thread.scrollTop = thread.scrollHeight;
  }

  // As the thread grows or its room shrinks, its end stays in view if it was.
  let isAtEnd = true;
  thread.onscroll = () =>
    (isAtEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < NEAR_THE_END);
  const follow = () => isAtEnd && (thread.scrollTop = thread.scrollHeight);
  new ResizeObserver(follow).observe(thread);

  async function send(signal) {
    const text = message.read();
    const earlier = turns;
    const opening =
      !earlier.length && instructions.read() ? [turn("system", new Passage(instructions.read()))] : [];
    const asked = [...earlier, ...opening, turn("user", new Passage(text))];
    const messages = asked.map(({ role, passage }) => ({ role, content: passage.text }));
    const answer = new Answer();
    const answered = [...asked, turn("assistant", answer.passage, answer.notes)];
    answer.passage.node.after(answer.ending);
    message.set("");
    panel.show(null);
    setTurns(answered);

    try {
      await answer.write(messages, signal, follow);
    } catch (error) {
      if (answer.passage.text) throw new Failure("broken", error.message);
      // Nothing was answered, so the message goes back to its box, before anything that was typed meanwhile.
      if (turns === answered) setTurns(earlier);
      message.set([text, message.box.value].filter(Boolean).join("\n"));
      throw error.kind === "too_long" && earlier.length ? new Failure("full") : error;
    } finally {
      follow();
    }
    if (turns !== answered || !answer.passage.text.trim()) return;
    panel.show({
      request: { messages, ...answer.written },
      passages: answered.map(({ passage }) => passage),
    });
  }

  function startAnew() {
    stop();
    clearFailure();
    panel.show(null);
    setTurns([]);
    message.box.focus();
  }

  setTurns(turns);
  remedies.full = { name: "New conversation", act: startAnew };
  const others = [button(say("New conversation"), startAnew, { id: "fresh" })];
  const composer = form({
    fields: [message.node],
    action: "Send",
    keys: "Enter",
    others,
    submit: () => isWorking() || work(send),
  });
  // On a touch screen there is no Shift+Enter, so there Enter starts a line.
  message.box.onkeydown = (event) => {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey);
    if (event.key !== "Enter" || !isPlain || isComposing(event) || isTouched()) return;
    event.preventDefault();
    composer.requestSubmit();
  };
  return element("section", { className: "card conversation" }, thread, panel.node, failureBox, composer);
}
