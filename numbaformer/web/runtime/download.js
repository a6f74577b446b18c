// Fetches the files that model.json lists. A large one is stored in parts, which are joined as they arrive.

import { sum } from "./numbers.js";

const FOLDER = new URL("../", import.meta.url);
const REPORT_EVERY = 50; // milliseconds

/** Returns model.json, and a promise of each file's bytes. `report` is given {loaded, total}. */
export async function download(report) {
  // Only this file keeps its name when the model changes, so it alone must never come from a cache.
  const response = await open("model.json", { cache: "no-cache" });
  const description = await response.json().catch(() => {
    throw new Error("model.json is damaged, or the host sent another page in its place.");
  });

  const total = sum(Object.values(description.files).flat().map((part) => part.bytes));
  let [loaded, reportedAt] = [0, 0];
  function count(bytes) {
    loaded += bytes;
    if (loaded < total && performance.now() - reportedAt < REPORT_EVERY) return;
    reportedAt = performance.now();
    report({ loaded, total });
  }
  report({ loaded, total });

  const files = {};
  for (const [name, parts] of Object.entries(description.files)) files[name] = joined(parts, count);
  return { description, files };
}

async function joined(parts, count) {
  const whole = new Uint8Array(sum(parts.map(fullSize)));
  let end = 0;
  const fetches = parts.map((part) => {
    const own = whole.subarray(end, (end += fullSize(part)));
    return part.bfloat16 ? fetchWidened(part, own, count) : fetchInto(part, own, count);
  });
  await Promise.all(fetches);
  return whole;
}

async function fetchInto({ path, bytes }, target, count) {
  const reader = (await open(path)).body.getReader();
  let filled = 0;
  while (true) {
    const { done, value } = await reader.read().catch((error) => {
      throw new Error(`The download of ${path} broke off: ${error.message}`);
    });
    if (done) break;
    if (filled + value.length > bytes) throw wrongSize(path, "more than", bytes);
    target.set(value, filled);
    filled += value.length;
    count(value.length);
  }
  if (filled < bytes) throw wrongSize(path, `only ${filled.toLocaleString("en")} of`, bytes);
}

/** A bfloat16 is the upper half of a float32. They arrive in the target's second half, and spread from there. */
async function fetchWidened(part, target, count) {
  await fetchInto(part, target.subarray(part.bytes), count);
  const halves = new Uint16Array(target.buffer, target.byteOffset + part.bytes, part.bytes / 2);
  const words = new Uint32Array(target.buffer, target.byteOffset, halves.length);
  for (let i = 0; i < halves.length; i++) words[i] = halves[i] << 16;
}

async function open(path, options) {
  const response = await fetch(new URL(path, FOLDER), options).catch((error) => {
    throw new Error(`${path} could not be fetched: ${error.message}`);
  });
  if (!response.ok) throw new Error(`The host answered ${response.status} for ${path}.`);
  return response;
}

function wrongSize(path, amount, bytes) {
  const size = `${amount} its ${bytes.toLocaleString("en")} bytes`;
  return new Error(`The host sent ${size} for ${path}. Copy the whole folder to the host again.`);
}

const fullSize = (part) => (part.bfloat16 ? 2 * part.bytes : part.bytes);
