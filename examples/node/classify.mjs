// Classifies texts with an exported classifier, in transformers.js.
//
//   npm install
//   node classify.mjs EXPORT "A warm, funny film" "Dull"

import path from "node:path";
import { env, pipeline } from "@huggingface/transformers";

const [folder, ...texts] = process.argv.slice(2);
env.allowRemoteModels = false;
env.localModelPath = path.dirname(path.resolve(folder));

// The library looks for graphs in a subfolder, unless it is told that there is none.
const classify = await pipeline("text-classification", path.basename(path.resolve(folder)), {
  subfolder: "",
  dtype: "fp32",
});
console.log(JSON.stringify(await classify(texts)));
