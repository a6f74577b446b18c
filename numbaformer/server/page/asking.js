// The frame of most views: a form, and beside it the latest result, which only a new result replaces.
import { failureBox } from "./alerts.js";
import { AttentionPanel } from "./attention.js";
import { element } from "./dom.js";
import { noticeList } from "./parts.js";
import { say } from "./words.js";
import { form, work } from "./work.js";

/**
 * `run(values, signal, show)` gets each field's value. It calls `show` with a result: its `content`, any
 * `notices`, and any `attention`, which is a request and the passages that it is drawn on.
 */
export function asking(model, { fields, action, run, others }) {
  const empty = element("p", { className: "empty" }, say("The result will appear here."));
  const result = element("div", { id: "result", ariaLive: "polite" }, empty);
  const panel = new AttentionPanel(model);

  const job = async (signal) => {
    const values = fields.map((field) => field.read());
    const show = ({ content, notices, attention }) => {
      result.replaceChildren(...content.flat(2).filter(Boolean), noticeList(notices));
      panel.show(attention);
      // On a phone the result is under the form.
      const { top } = result.getBoundingClientRect();
      if (top < 0 || top > innerHeight / 3) result.scrollIntoView({ block: "nearest" });
    };
    await run(values, signal, show);
  };

  const inputs = form({ fields: fields.map((field) => field.node), action, others, submit: () => work(job) });
  return element(
    "div",
    { className: "columns" },
    element("section", {}, element("div", { className: "card" }, inputs), failureBox),
    element("section", { className: "card outcome" }, element("h2", {}, say("Result")), result, panel.node),
  );
}
