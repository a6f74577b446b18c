// All that the page asks of a model. This one asks the server; an export for the web has its own.
import { Failure } from "./failure.js";

const NEW_TOKENS = 100; // of a continuation
const BY_STATUS = { 400: "refused", 403: "forbidden", 408: "unreachable", 413: "too_large", 429: "busy" };
const FROM_A_PROXY = [404, 502, 503, 504]; // when the server behind it is down

let key = "";
let model; // as the page knows it
let answeredBy; // when the server that gave the latest result was started

export function setKey(given) {
  key = given;
}

export async function describe({ signal }) {
  model = await running(signal);
  return model;
}

/** An example is a list of one text or two, or a file. */
export async function predict(examples, { signal, options = {} }) {
  const body = model.files ? asForm(examples, options) : { texts: examples.map(asTexts), ...options };
  const { results } = await read(await ask("predict", body, signal), signal);
  return results;
}

/** The best first. A score is an embedder's own similarity, or a reranker's relevance from 0 to 1. */
export async function rank(query, documents, { signal }) {
  const { results } = await read(await ask("v1/rerank", { query, documents }, signal), signal);
  const field = model.view.result === "similarity" ? "raw_score" : "relevance_score";
  return results.map((each) => ({ index: each.index, score: each[field], notices: each.notices }));
}

/** The pieces that follow a text, or a list of messages. */
export async function* write(prompt, { signal }) {
  const options = { stream: true, return_token_ids: true };
  const response = Array.isArray(prompt)
    ? await ask("v1/chat/completions", { messages: prompt, ...options }, signal)
    : await continueWithin(NEW_TOKENS, { prompt, ...options }, signal);
  for await (const { error, choices, notices } of events(response, signal)) {
    if (error) throw new Failure("fault", error.message);
    const [{ delta, text, token_ids: ids }] = choices;
    yield { text: delta?.content ?? text, ids, notices };
  }
}

/** Null if the model has none. The request and the map are those of `/attention`. */
export async function attention(request, { signal }) {
  if ((await unchanged(signal)).created !== answeredBy) throw new Failure("restarted");
  try {
    return await read(await send("attention", request, signal), signal);
  } catch (error) {
    if (error.code === "no_attention") return null;
    throw error;
  }
}

/** A lone text with a tab in it would be taken for a pair, unless it is in a list. */
function asTexts(texts) {
  const mayBeSplit = model.texts.includes(2) && texts[0].includes("\t");
  return texts.length === 2 || mayBeSplit ? texts : texts[0];
}

function asForm(files, options) {
  const form = new FormData();
  for (const file of files) form.append("file", file);
  for (const [name, value] of Object.entries(options)) form.append(name, value);
  return form;
}

/** The server refuses a limit that does not fit beside the prompt, so a long prompt asks for less. */
async function continueWithin(limit, body, signal) {
  try {
    return await ask("v1/completions", { ...body, max_tokens: limit }, signal);
  } catch (error) {
    if (error.kind !== "too_long" || limit === 1) throw error;
    return continueWithin(limit >> 1, body, signal);
  }
}

async function running(signal) {
  const { data } = await read(await send("v1/models", undefined, signal), signal);
  return data[0];
}

/** The server may have been restarted with another model, whose results this view would misread. */
async function unchanged(signal) {
  const now = await running(signal);
  const essence = (each) => JSON.stringify({ ...each, created: 0 });
  if (essence(now) !== essence(model)) throw new Failure("changed", "", { name: now.id });
  return now;
}

async function ask(path, body, signal) {
  const { created } = await unchanged(signal);
  const response = await send(path, body, signal);
  answeredBy = created;
  return response;
}

async function send(path, body, signal) {
  if (/[^ -~]/.test(key)) throw new Failure("key", "", { given: key }); // a header cannot even hold it
  const request = { signal, headers: key ? { Authorization: `Bearer ${key}` } : {} };
  if (body instanceof FormData) {
    Object.assign(request, { method: "POST", body });
  } else if (body) {
    Object.assign(request, { method: "POST", body: JSON.stringify(body) });
    request.headers["Content-Type"] = "application/json";
  }
  const response = await overNetwork(fetch(path, request), signal);
  if (!response.ok) throw await refusal(response);
  return response;
}

async function refusal(response) {
  const { status } = response;
  if (status === 401) return new Failure("key", "", { given: key });
  const { error } = await response.json().catch(() => ({})); // a proxy answers in HTML
  let kind = BY_STATUS[status] ?? "fault";
  if (error?.code === "context_length_exceeded" || error?.message.startsWith("too long")) kind = "too_long";
  if (!error && FROM_A_PROXY.includes(status)) kind = "unreachable";
  return Object.assign(new Failure(kind, error?.message ?? `HTTP ${status}`), { code: error?.code });
}

const read = (response, signal) => overNetwork(response.json(), signal);

async function overNetwork(promise, signal) {
  try {
    return await promise;
  } catch {
    signal.throwIfAborted();
    throw new Failure("unreachable");
  }
}

/** The data of server-sent events. A stream that ends before `[DONE]` has broken off. */
async function* events(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { value, done } = await overNetwork(reader.read(), signal);
    if (done) throw new Failure("unreachable");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}
