// transformers.js in a worker, with the calls that a web export's back end has.

import { env, pipeline } from "./modules/@huggingface/transformers/dist/transformers.min.js";

// The plain build of the runtime is half the size of the library's default one.
const build = new URL("modules/onnxruntime-web/dist/ort-wasm-simd-threaded", import.meta.url).href;
env.backends.onnx.wasm.wasmPaths = { mjs: `${build}.mjs`, wasm: `${build}.wasm` };
Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "./" });
Object.assign(env, { useBrowserCache: false, useWasmCache: false });

const BATCH = 16; // texts of like lengths, so that little is padding
let model;

const methods = {
  async describe(task, name, options) {
    model = await pipeline(task, name, { device: "wasm", ...options });
  },
  async predict(examples) {
    const order = [...examples.keys()].sort((a, b) => examples[a][0].length - examples[b][0].length);
    const results = [];
    for (let start = 0; start < order.length; start += BATCH) {
      const batch = order.slice(start, start + BATCH);
      const vectors = await model(batch.map((i) => examples[i][0]), { pooling: "mean", normalize: true });
      for (const [row, prediction] of vectors.tolist().entries()) results[batch[row]] = { prediction };
    }
    return results;
  },
  async write(prompt, tokens) {
    const [{ generated_text }] = await model(prompt, { max_new_tokens: tokens, do_sample: false, return_full_text: false });
    return generated_text;
  },
};

self.onmessage = async ({ data: [method, ...parameters] }) => {
  try {
    postMessage({ result: await methods[method](...parameters) });
  } catch (error) {
    postMessage({ error: String(error) });
  }
};
