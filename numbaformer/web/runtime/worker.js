// Answers the calls of backend.js, one at a time.

import { download } from "./download.js";
import { Graph, startRuntime } from "./graph.js";
import { Refusal } from "./refusal.js";
import { Tokenizer } from "./tokenizer.js";

const stoppers = new Map(); // an AbortController for each call that has not ended
let queue = Promise.resolve();
let task = null;

const methods = {
  async load(report) {
    try {
      return await load(report);
    } catch (error) {
      throw new Refusal("load", error.message ?? String(error));
    }
  },
  predict: (_, examples) => task.predict(examples),
  async rank(_, query, documents) {
    const results = await task.rank(query, documents);
    return results.map((result, index) => ({ index, ...result })).sort((a, b) => b.score - a.score);
  },
  async write(report, prompt) {
    for await (const piece of task.write(prompt)) report(piece);
  },
};

self.onmessage = ({ data: { id, method, parameters } }) => {
  if (method === "stop") return stoppers.get(id)?.abort();
  stoppers.set(id, new AbortController());
  queue = queue.then(() => answer(id, method, parameters));
};

async function answer(id, method, parameters) {
  Graph.signal = stoppers.get(id).signal;
  try {
    const result = await methods[method]((piece) => postMessage({ id, piece }), ...parameters);
    postMessage({ id, result });
  } catch (error) {
    const kind = error instanceof Refusal ? error.kind : "fault";
    postMessage({ id, failure: { kind, detail: error.message ?? String(error) } });
  } finally {
    stoppers.delete(id);
  }
}

/** The tokenizer and the runtime start while the weights are still on their way. */
async function load(report) {
  const { description, files } = await download(report);
  const [{ default: Task }, tokenizer] = await Promise.all([
    import(`./tasks/${description.script}.js`),
    files.tokenizer.then((bytes) => new Tokenizer(JSON.parse(new TextDecoder().decode(bytes)), description)),
    files.ort.then(startRuntime),
    ...Object.values(files),
  ]);
  const graphs = {};
  for (const name of description.graphs) {
    graphs[name] = await Graph.open(await files[name], await files.weights);
  }
  task = new Task();
  Object.assign(task, description.settings, { tokenizer, graphs, maxLength: description.model.max_length });
  await task.start?.(files);
  return description.model;
}
