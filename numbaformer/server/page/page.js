// Whatever a user or a model wrote enters the page as a text node, and never as markup.
const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
let model, shown, map, running;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body, signal) {
  const isForm = body instanceof FormData; // whose type, with its boundary, the browser states
  const headers = isForm ? {} : { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const sent = isForm ? body : JSON.stringify(body);
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: sent, signal });
  if (response.status === 401) $("login").hidden = false;
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

/** A handler that cancels the one before it, and shows its error. */
const guarded = (work) => async (event) => {
  event?.preventDefault();
  running?.abort();
  running = new AbortController();
  $("error").textContent = "";
  try {
    await work(running.signal);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
};

/** What befell a text, under the result. `about` says which text, if there are several. */
function note(notices = [], about = "") {
  $("notes").append(...notices.map(({ message }) => element("li", {}, about + message)));
}

function bar(name, share, value, isChosen) {
  const parts = [element("span", {}, name), element("meter", { value: share, ariaLabel: name }), element("span", {}, value)];
  return element("div", { className: isChosen ? "bar chosen" : "bar" }, ...parts);
}

/** For each view that a task may declare, what to show of a result. */
const views = {
  json: ({ prediction, notices, ...details }) => [
    typeof prediction === "string" ? prediction : JSON.stringify(prediction),
    ...Object.entries(details).map(([name, value]) => element("div", {}, element("small", {}, `${name}: ${JSON.stringify(value)}`))),
  ],
  target: (result) => [result.prediction],
  text: (result) => [String(result.prediction ?? "")],
  labels: (result) =>
    Object.entries(result.probabilities)
      .sort((a, b) => b[1] - a[1])
      .filter(([label], place) => place < 8 || [result.prediction].flat().includes(label))
      .map(([label, share]) => bar(label, share, percent(share), [result.prediction].flat().includes(label))),
  entities(result, text) {
    const characters = Array.from(text); // offsets count code points
    const parts = [];
    let place = 0;
    for (const { start, end, type, confidence } of result.prediction) {
      const name = characters.slice(start, end).join("");
      parts.push(characters.slice(place, start).join(""));
      parts.push(element("mark", { title: percent(confidence) }, name, element("small", {}, type)));
      place = end;
    }
    return [...parts, characters.slice(place).join("")];
  },
};

async function write(text, signal) {
  const [path, prompt] = model.chat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: text }] }]
    : ["v1/completions", { prompt: text, max_tokens: Math.min(100, model.max_length >> 1) }];
  const response = await call(path, { ...prompt, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (pending + part.value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((each) => each !== "data: [DONE]")) {
      const { error, choices, notices } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      $("result").append(choices[0].delta?.content ?? choices[0].text ?? "");
      note(notices);
    }
  }
  return $("result").textContent;
}

async function rank(query, documents, signal) {
  const { results } = await (await call("v1/rerank", { query, documents }, signal)).json();
  const show = ({ index, relevance_score: score }, place) => bar(documents[index], score, score.toFixed(3), !place);
  $("result").append(...results.map(show));
  for (const [place, { notices }] of results.entries()) note(notices, `Result ${place + 1}: `);
}

function upload() {
  const form = new FormData();
  form.append("file", $("file").files[0]);
  return form;
}

async function run(signal) {
  const text = $("text").value;
  const second = $("second").value;
  $("result").replaceChildren();
  $("notes").replaceChildren();
  $("attention").hidden = true;
  shown = { text: second.trim() && model.texts.includes(2) ? [text, second] : text };
  const view = model.view.result;
  if (model.files) {
    const [result] = (await (await call("predict", upload(), signal)).json()).results;
    $("result").append(...(views[view] ?? views.json)(result));
    note(result.notices);
  } else if (view === "stream") {
    shown.answer = await write(text, signal);
  } else if (view === "ranking") {
    await rank(text, second.split("\n").filter((line) => line.trim()), signal);
  } else {
    const [result] = (await (await call("predict", { texts: [shown.text] }, signal)).json()).results;
    $("result").append(...views[view](result, text));
    note(result.notices);
    if (view === "target") shown.answer = result.prediction;
  }
  if (!model.attention) return;
  // The result stands even where its text is too long for a map of attention.
  await attend(signal).catch((error) => {
    if (error.status !== 400) throw error;
    note([error], "No attention map: ");
  });
}

async function attend(signal, choice = {}) {
  map = await (await call("attention", { ...shown, ...choice }, signal)).json();
  const numbers = (count) => Array.from({ length: count }, (_, i) => new Option(i + 1));
  $("kind").replaceChildren(...map.kinds.map((kind) => new Option(kind)));
  $("layer").replaceChildren(...numbers(map.layers));
  $("head").replaceChildren(new Option("mean of all", ""), ...numbers(map.heads));
  [$("kind").value, $("layer").value, $("head").value] = [map.kind, map.layer, choice.head ?? ""];
  const pointed = [...$("queries").children].findIndex((each) => each.tabIndex === 0);
  const visible = (token) => token.replaceAll("\n", "↵").trim() || "␣";
  const button = (token, i) => element("button", { onpointerenter: () => point(i), onfocus: () => point(i) }, visible(token));
  $("queries").replaceChildren(...map.queries.map(button));
  $("keys").replaceChildren(...map.keys.map((token) => element("span", {}, visible(token))));
  $("attention").hidden = false;
  point(choice.layer ? pointed : map.kind === "decoder" ? map.queries.length - 1 : 0);
}

function point(query) {
  const weights = map.weights[query];
  const most = Math.max(...weights);
  for (const [i, button] of [...$("queries").children].entries()) {
    button.tabIndex = i === query ? 0 : -1;
    button.ariaPressed = i === query;
  }
  for (const [i, key] of [...$("keys").children].entries()) {
    key.style.setProperty("--weight", (0.85 * Math.sqrt(weights[i] / most)).toFixed(3));
    key.title = percent(weights[i]);
  }
  const name = (side, i) => `“${$(side).children[i].textContent}”`;
  const best = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 3);
  const listed = best.map((i) => `${name("keys", i)} ${percent(weights[i])}`).join(", ");
  $("summary").textContent = `${name("queries", query)} attends most to ${listed}`;
}

async function connect(signal) {
  [model] = (await (await call("v1/models", undefined, signal)).json()).data;
  document.title = $("name").textContent = model.id;
  const reads = model.files ? "It reads a file." : `It reads up to ${model.max_length} tokens.`;
  $("about").textContent = `Task: ${model.chat ? "chat" : model.task}. ${reads}`;
  $("login").hidden = true;
  $("form").hidden = false;
  $("other").hidden = model.view.result !== "ranking" && !model.texts.includes(2);
  if (model.view.first) $("first-name").textContent = model.view.first;
  if (model.view.second) $("second-name").textContent = model.view.second;
  if (model.texts.length === 2) $("second-name").textContent = "Second text, if the model takes a pair";
  if (model.files) {
    [$("writer").hidden, $("text").required, $("other").hidden] = [true, false, true];
    [$("chooser").hidden, $("file").required, $("file").accept] = [false, true, model.files.join()];
    $("file-name").textContent = model.view.first ?? "File";
  }
  $(model.files ? "file" : "text").focus();
}

const choice = () => ({ kind: $("kind").value, layer: +$("layer").value, head: +$("head").value || null });
$("login").onsubmit = guarded(connect);
$("form").onsubmit = guarded(run);
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.isComposing) $("form").requestSubmit();
};
$("kind").onchange = guarded((signal) => attend(signal, { kind: $("kind").value }));
$("layer").onchange = $("head").onchange = guarded((signal) => attend(signal, choice()));
$("queries").onkeydown = (event) => {
  const step = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
  event.target[step]?.focus();
};
guarded(connect)();
