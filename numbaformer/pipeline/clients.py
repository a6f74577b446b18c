"""What an export holds for clients in other languages: settings that they know, samples, and a README."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numbaformer.models import Encoder, LanguageModel, Model
from numbaformer.tasks.base import Engine, Task
from numbaformer.tasks.embed import Embed

SAMPLES = "Why do we work?", "A warm film.", "你好，世界。"

_README = """\
# An ONNX export of a {model_class} (task: {task})

| File | Holds |
| --- | --- |
| `*.onnx` | The graphs, over int64 `input_ids` and `attention_mask`: any batch size, up to {limit} tokens |
| `tokenizer.json`, `tokenizer_config.json` | Text to ids, special tokens included, and back |
| `config.json` | The shape and the task's settings, and any labels as `id2label` |
| `samples.json` | A few texts with their ids and outputs, to check a client against |

In this folder, with `pip install onnxruntime tokenizers`:

```python
import json

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

config = json.load(open("config.json", encoding="utf-8"))
tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on
session = InferenceSession("{graph}")

ids = np.array([tokenizer.encode({text}).ids], np.int64)
inputs = {{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}}
[out] = session.run(None, {{each.name: inputs[each.name] for each in session.get_inputs()}})[0]
print({result})
```
"""
_RESULTS = {
    "translate": "tokenizer.decode(out.tolist())",
    "lm": "tokenizer.decode(out.tolist())",
    "classify": 'config["id2label"][str(out.argmax())]',
    "tag": '[config["id2label"][str(best)] for best in out.argmax(1)]',
    "mlm": "tokenizer.decode(out.argmax(1).tolist())",
    "embed": "out.mean(0)",
}


def write_client_files(
    folder: Path, task: Task, model: Model, engine: Engine, origin: dict[str, Any] | None
) -> None:
    """Add to a folder that holds the graphs, which `engine` runs, and our `config.json`."""
    own = json.loads((folder / "config.json").read_bytes())
    known = origin["config.json"] if origin else _as_hugging_face(model)
    labels = dict(enumerate(own.get("labels", [])))
    names = (
        {"id2label": labels, "label2id": {label: index for index, label in labels.items()}} if labels else {}
    )
    stale = "architectures", "id2label", "label2id", "torch_dtype", "dtype", "transformers.js_config"
    _write(folder / "config.json", {**{k: v for k, v in known.items() if k not in stale}, **names, **own})
    _write(folder / "tokenizer_config.json", _tokenizer_settings(task, model, origin))
    with _unlogged(task):
        samples = [sample for text in SAMPLES if (sample := _sample(task, engine, text))]
    _write(folder / "samples.json", samples)
    graph = "generate.onnx" if task.generation else "model.onnx"
    facts = {
        "model_class": own["model_class"],
        "task": task.name,
        "limit": model.config.max_length,
        "graph": graph,
    }
    readme = _README.format(**facts, text=json.dumps(SAMPLES[1]), result=_RESULTS[task.name])
    (folder / "README.md").write_text(readme, encoding="utf-8")


def _as_hugging_face(model: Model) -> dict[str, Any]:
    """Clients choose how to feed a graph by its `model_type`. These have the same inputs as ours."""
    config = model.config
    if not isinstance(model, Encoder if config.recurrence else Encoder | LanguageModel):
        return {}
    return {
        "model_type": "bert" if isinstance(model, Encoder) else "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads or config.heads,
        "num_hidden_layers": config.encoder_layers if isinstance(model, Encoder) else config.decoder_layers,
        "max_position_embeddings": config.max_length,
        "bos_token_id": None,
    }


def _tokenizer_settings(task: Task, model: Model, origin: dict[str, Any] | None) -> dict[str, Any]:
    pad = next((name for name in ("<pad>", "[PAD]") if name in task.tokenizer.special_tokens), None)
    if origin:
        return {"pad_token": pad, **origin["tokenizer_config.json"], "model_max_length": task.max_length}
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if model.config.segments > 1 else [])]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad, "model_input_names": inputs}
    return {**settings, "model_max_length": task.max_length, "clean_up_tokenization_spaces": False}


@contextmanager
def _unlogged(task: Task) -> Iterator[None]:
    """A task's warnings about the samples, such as one cut short, would name lines that no user gave."""
    log = logging.getLogger(type(task).__module__)
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled


def _sample(task: Task, engine: Engine, text: str) -> dict[str, Any] | None:
    """None for a text that the model has no room for."""
    sample: dict[str, Any] = {"text": text, "input_ids": (ids := task.tokenizer.encode(text))}
    if len(ids) >= task.max_length:
        return None
    if task.generation:
        options = {"max_new_tokens": 8} if task.name == "lm" else {}
        return {**sample, **options, "prediction": task.predict(engine, [text], **options)[0]["prediction"]}
    if isinstance(task, Embed):
        return {**sample, "embedding": task.vectors(engine, [text], per_token=False)[0].tolist()}
    logits = engine.logits([ids])
    return (
        {**sample, "logits": logits[0].tolist()}
        if task.name == "classify"
        else {**sample, "argmax": logits.argmax(1).tolist()}
    )


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
