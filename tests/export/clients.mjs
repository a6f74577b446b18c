// Runs exports on raw text, with none of our Python. Each function takes a job of test_javascript.py.

/** A graph in onnxruntime-node or onnxruntime-web. `open(name)` gives a session, and `read(name)` a JSON file. */
export async function runGraph(ort, Tokenizer, open, read, job) {
  const tokenizer = new Tokenizer(await read("tokenizer.json"), await read("tokenizer_config.json"));
  const rows = job.texts.map((text) => {
    const [first, text_pair] = [text].flat();
    return tokenizer.encode(first, { text_pair, return_token_type_ids: true });
  });
  const width = Math.max(...rows.map((row) => row.ids.length));
  const padded = (key) => {
    const values = rows.flatMap((row) => [...Array(width - row.ids.length).fill(0), ...(row[key] ?? row.ids.map(() => 0))]);
    return new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [rows.length, width]);
  };
  const known = {
    input_ids: padded("ids"),
    attention_mask: padded("attention_mask"),
    token_type_ids: padded("token_type_ids"),
    max_new_tokens: new ort.Tensor("int64", BigInt64Array.of(BigInt(job.limit ?? 0)), []),
  };
  const session = await open(job.graph);
  const outputs = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, known[name]])));
  const { data, dims } = outputs[job.output];
  const found = rows.map((_, i) => Array.from(data.slice(i * dims[1], (i + 1) * dims[1]), Number));
  if (job.output !== "sequences") return found;
  return found.map((ids) => tokenizer.decode(ids.slice(job.continues ? width : 0), { skip_special_tokens: true }));
}

/** The same through transformers.js, which finds the graphs and runs the search by itself. */
export async function runTransformers(library, name, job) {
  const options = { subfolder: "", dtype: "fp32" };
  const tokenizer = await library.AutoTokenizer.from_pretrained(name);
  const model = await library[job.model_class].from_pretrained(name, options);
  const found = [];
  for (const text of job.texts) {
    const [first, text_pair] = [text].flat();
    const inputs = tokenizer(first, { text_pair });
    if (job.output === "sequences") {
      const [ids] = (await model.generate({ ...inputs, max_new_tokens: job.limit, do_sample: false })).tolist();
      const start = job.continues ? inputs.input_ids.dims[1] : 0;
      found.push(tokenizer.decode(ids.slice(start), { skip_special_tokens: true }));
    } else {
      found.push((await model(inputs))[job.output].tolist()[0]);
    }
  }
  return found;
}
