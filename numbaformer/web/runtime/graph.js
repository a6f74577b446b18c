// An ONNX graph in onnxruntime-web, and an encoder's passes through it.

import * as ort from "../vendor/onnxruntime-web/ort.js";
import { finite } from "./numbers.js";

const TOKENS_AT_ONCE = 512; // enough to fill the kernels, and few enough for Stop to be heard soon
const MOST_THREADS = 4;

/** The runtime is handed its binary, so the type that a host gives .wasm files does not matter. */
export async function startRuntime(binary) {
  ort.env.wasm.wasmBinary = binary;
  // Threads share memory, which a browser allows only if the host sends the headers of isolation.
  ort.env.wasm.numThreads = self.crossOriginIsolated ? Math.min(MOST_THREADS, navigator.hardwareConcurrency) : 1;
  ort.env.logLevel = "error";
  // It starts with its first session, even one of no graph. That can happen while the weights download.
  await ort.InferenceSession.create(new Uint8Array(), { logSeverityLevel: 4 }).catch(() => {});
}

export const integers = (values, shape) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), shape);
export const floats = (values, shape) => new ort.Tensor("float32", values, shape);
export const flag = (value) => new ort.Tensor("bool", [value], [1]);

export class Graph {
  static signal = null; // that of the call under way

  static async open(bytes, weights) {
    const externalData = [{ path: "model.onnx_data", data: weights }];
    // A matrix in blocks is then dequantised once, and not at every pass.
    const extra = { session: { disable_quant_qdq: "1" } };
    return new Graph(await ort.InferenceSession.create(bytes, { externalData, extra, logSeverityLevel: 3 }));
  }

  constructor(session) {
    this.session = session;
    this.inputs = new Map(session.inputMetadata.map(({ name, shape }) => [name, shape]));
    this.outputWidth = session.outputMetadata[0].shape.at(-1);
  }

  /** Feeds that the graph does not take are left out. */
  async run(feeds, outputs = this.session.outputNames) {
    await readMessages();
    Graph.signal.throwIfAborted();
    const wanted = Object.fromEntries(this.session.inputNames.map((name) => [name, feeds[name]]));
    return this.session.run(wanted, outputs);
  }

  /**
   * Each output of each sequence, which is {ids, second}. An output of the whole sequence is one row of
   * floats, and an output of each token is a list of rows. `keep` may reduce them, to save memory.
   */
  async read(sequences, keep = (outputs) => outputs) {
    const results = [];
    for (const indices of batchesByLength(sequences)) {
      const batch = indices.map((index) => sequences[index]);
      const outputs = Object.entries(await this.run(padded(batch)));
      for (const [row, index] of indices.entries()) {
        const own = outputs.map(([name, tensor]) => [name, rowsOf(tensor, row, batch[row].ids.length)]);
        results[index] = keep(Object.fromEntries(own), index);
      }
    }
    return results;
  }
}

export function padded(batch) {
  const length = Math.max(1, ...batch.map(({ ids }) => ids.length));
  function table(valueAt) {
    const rows = batch.map((sequence) => Array.from({ length }, (_, i) => valueAt(sequence, i)));
    return integers(rows.flat(), [batch.length, length]);
  }
  return {
    input_ids: table(({ ids }, i) => ids[i] ?? 0),
    attention_mask: table(({ ids }, i) => i < ids.length),
    token_type_ids: table(({ ids, second }, i) => i >= second && i < ids.length),
  };
}

function batchesByLength(sequences) {
  const lengthOf = (index) => sequences[index].ids.length;
  const batches = [];
  for (const index of [...sequences.keys()].sort((a, b) => lengthOf(a) - lengthOf(b))) {
    const batch = batches.at(-1);
    if (batch && (batch.length + 1) * lengthOf(index) <= TOKENS_AT_ONCE) batch.push(index);
    else batches.push([index]);
  }
  return batches;
}

function rowsOf({ data, dims }, row, length) {
  const size = data.length / dims[0];
  const own = data.subarray(row * size, (row + 1) * size);
  if (dims.length < 3) return finite(own);
  return Array.from({ length }, (_, i) => finite(own.subarray(i * dims[2], (i + 1) * dims[2])));
}

/** A pass never gives way to the event loop by itself, so a call to stop would wait for the whole job. */
function readMessages() {
  return new Promise((resolve) => {
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

const channel = new MessageChannel(); // a timer would wait 4 ms
