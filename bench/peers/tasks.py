"""The peers of `bench.races.tasks`: ONNX Runtime on PyTorch's export of an encoder, and CTranslate2.

Each is a function from inputs to results, with the least code that a user could write. As a command, it reads
a JSON list: `python -m bench.peers.tasks TASK FOLDER PRECISION THREADS FILE`. It imports none of numbaformer.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

NEW_TOKENS, PREFIX = 16, "translate English to German: "
_BATCH = 32
_HEADS = {
    "classify": "ForSequenceClassification",
    "score": "ForSequenceClassification",
    "embed": "",
    "rank": "",
    "tag": "ForTokenClassification",
    "answer": "ForQuestionAnswering",
    "mlm": "ForMaskedLM",
}


def name_of(task: str) -> str:
    return "ONNX Runtime" if task in _HEADS else "CTranslate2"


def convert(task: str, model: str, folder: Path) -> None:
    """Write the peer's files, for float32 and for int8."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if task in _HEADS:
        _export(getattr(transformers, f"AutoModel{_HEADS[task]}").from_pretrained(model), tokenizer, folder)
    else:
        from ctranslate2.converters import TransformersConverter

        for precision in ("float32", "int8"):
            TransformersConverter(model).convert(str(folder / precision), quantization=precision, force=True)
    if task == "chat":
        turn = [{"role": "user", "content": "{}"}]
        template = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        (folder / "template.txt").write_text(template)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _export(model: Any, tokenizer: Any, folder: Path) -> None:
    """With ONNX Runtime's own fusions for BERT, and its dynamic quantisation."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    example = dict(tokenizer(["A short text", "Another"], padding=True, return_tensors="pt"))
    if not hasattr(model.config, "type_vocab_size"):
        example.pop("token_type_ids", None)

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            found = self.model(**dict(zip(example, inputs, strict=True)))
            return torch.stack(found[:2], 2) if "start_logits" in found else found[0]

    model.set_attn_implementation("eager")
    model.config.save_pretrained(folder)
    graph, axes = folder / "float32.onnx", {name: {0: "batch", 1: "length"} for name in example}
    torch.onnx.export(
        Positional().eval(),
        (*example.values(),),
        graph,
        input_names=[*example],
        dynamic_axes=axes,
        dynamo=False,
    )
    heads, width = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(graph), "bert", heads, width, opt_level=0).save_model_to_file(str(graph))
    quantize_dynamic(graph, folder / "int8.onnx", per_channel=True, extra_options={"DefaultTensorType": 1})


def open_peer(task: str, folder: Path, precision: str, threads: int) -> Callable[[list[Any]], Any]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return (_encoder if task in _HEADS else _writer)(task, folder, precision, threads, tokenizer)


def _encoder(task: str, folder: Path, precision: str, threads: int, tokenizer: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / f"{precision}.onnx", options)
    names = [each.name for each in session.get_inputs()]
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    labels = json.loads((folder / "config.json").read_text()).get("id2label")

    def result(output: Any, encoding: Any, text: Any) -> Any:
        if task in ("classify", "score"):
            return labels[str(output.argmax())] if task == "classify" else float(output[0])
        rows = output[: len(encoding)]
        if task == "tag":
            return sorted({labels[str(best)][2:] for best in rows[1:-1].argmax(1)} - {""})
        if task == "mlm":
            return tokenizer.id_to_token(rows[encoding.tokens.index("[MASK]")].argmax())
        if task == "answer":
            first = encoding.sequence_ids.index(1)
            spans = rows[first:-1, :1] + rows[first:-1, 1]
            spans[np.tril_indices(len(spans), -1)] = -np.inf
            start, end = np.unravel_index(spans.argmax(), spans.shape)
            return text[1][encoding.offsets[first + start][0] : encoding.offsets[first + end][1]]
        vector = rows.mean(0)
        return vector / np.linalg.norm(vector)

    def predict(texts: list[Any]) -> list[Any]:
        """In batches of like lengths."""
        encodings = tokenizer.encode_batch([each if isinstance(each, str) else tuple(each) for each in texts])
        order, results = sorted(range(len(texts)), key=lambda i: len(encodings[i])), [None] * len(texts)
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            inputs = {name: np.zeros((len(batch), len(encodings[batch[-1]])), np.int64) for name in names}
            for row, i in enumerate(batch):
                for name in names:
                    inputs[name][row, : len(encodings[i])] = getattr(encodings[i], fields[name])
            for output, i in zip(session.run(None, inputs)[0], batch, strict=True):
                results[i] = result(output, encodings[i], texts[i])
        return results

    def rank(texts: list[str]) -> list[float]:
        query, *documents = predict([texts[0], *texts])
        return [float(query @ each) for each in documents]

    return rank if task == "rank" else predict


def _writer(task: str, folder: Path, precision: str, threads: int, tokenizer: Any) -> Any:
    for name in ("torch", "transformers"):  # its converters would take seconds to import them
        sys.modules.setdefault(name, None)
    import ctranslate2

    kind = ctranslate2.Translator if task == "translate" else ctranslate2.Generator
    model = kind(str(folder / precision), compute_type=precision, intra_threads=threads)
    template = {"lm": "{}", "translate": PREFIX + "{}"}.get(task) or (folder / "template.txt").read_text()

    def write(texts: list[str]) -> list[str]:
        prompts = [each.tokens for each in tokenizer.encode_batch([template.format(text) for text in texts])]
        if task == "translate":
            found = model.translate_batch(prompts, beam_size=1, max_batch_size=_BATCH)
            ids = [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in found]
        else:
            lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "include_prompt_in_result": False}
            ids = [each.sequences_ids[0] for each in model.generate_batch(prompts, **lengths)]
        return [tokenizer.decode(each) for each in ids]

    return write


if __name__ == "__main__":
    task, folder, precision, threads, file = sys.argv[1:]
    peer = open_peer(task, Path(folder), precision, int(threads))
    for each in peer(json.loads(Path(file).read_text())):
        print(json.dumps(each.tolist() if isinstance(each, np.ndarray) else each))
