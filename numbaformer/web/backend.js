// The page's back end in an exported folder. The model runs in a worker, so the page never waits for it.

import { Failure } from "./failure.js";

let worker = null;
let count = 0;
const listeners = new Map(); // for each call under way, by its number

/** Loads the model. A second call starts afresh, since a runtime that failed to start stays broken. */
export async function describe({ signal, onProgress } = {}) {
  worker?.terminate();
  worker = new Worker(new URL("runtime/worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => listeners.get(data.id)?.(data);
  worker.onerror = (event) => {
    const detail = event.message ?? "A script in runtime/ or vendor/ is missing, or is not served as JavaScript.";
    for (const listen of listeners.values()) listen({ failure: { kind: "load", detail } });
  };
  return last(call("load", [], signal), onProgress);
}

export function predict(examples, { signal } = {}) {
  return last(call("predict", [examples], signal));
}

export function rank(query, documents, { signal } = {}) {
  return last(call("rank", [query, documents], signal));
}

export function write(prompt, { signal } = {}) {
  return call("write", [prompt], signal);
}

/** Yields what the worker reports on the way, and returns its result. */
async function* call(method, parameters, signal) {
  signal?.throwIfAborted();
  const id = ++count;
  const messages = [];
  let wake = () => {};
  const stop = () => wake();
  listeners.set(id, (message) => {
    messages.push(message);
    wake();
  });
  signal?.addEventListener("abort", stop);
  worker.postMessage({ id, method, parameters });
  try {
    while (true) {
      if (!messages.length && !signal?.aborted) await new Promise((resolve) => (wake = resolve));
      signal?.throwIfAborted();
      const message = messages.shift();
      if (message.failure) throw new Failure(message.failure.kind, message.failure.detail);
      if ("result" in message) return message.result;
      yield message.piece;
    }
  } finally {
    listeners.delete(id);
    signal?.removeEventListener("abort", stop);
    worker.postMessage({ id, method: "stop" });
  }
}

async function last(pieces, onPiece) {
  while (true) {
    const { done, value } = await pieces.next();
    if (done) return value;
    onPiece?.(value);
  }
}
