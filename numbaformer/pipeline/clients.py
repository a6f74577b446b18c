"""What an export holds for other programs: settings that they know, samples, and a README that is checked."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numbaformer.core.roles import Decodes, Translates
from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json, write_whole
from numbaformer.models import Model
from numbaformer.pipeline.snippets import snippet
from numbaformer.pretrained.embedders import write_cross_encoder, write_embedder
from numbaformer.pretrained.generation import generation_config
from numbaformer.pretrained.sentencepiece import write_models
from numbaformer.pretrained.vocabularies import client_settings
from numbaformer.pretrained.writer import head_settings, write_checkpoint
from numbaformer.tasks.base import Engine, Task
from numbaformer.tasks.classify import MultiLabel
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.lm import Continue
from numbaformer.tasks.score import Score
from numbaformer.tasks.sequence import SequenceTask
from numbaformer.tasks.tag import Tag
from numbaformer.tasks.translate import Translate
from numbaformer.text.unicode import composed

SAMPLES = "Why do we work?", "A warm film.", "你好，世界。"
# Clients go wrong on decomposed accents, on text that spells a special token, and on the spaces round marks.
_AWKWARD = "Zoe\u0308's cafe\u0301", "a [SEP] </s>", "@Ada,  in #北京!"

_README = """\
# An ONNX export of a {model_class} (task: {task})

| File | Holds |
| --- | --- |
| `*.onnx` | The graphs, over int64 `input_ids` and `attention_mask`: any batch size, up to {limit} tokens |
| `tokenizer.json`, `tokenizer_config.json` | Text to ids, special tokens included, and back |
| `config.json` | The shape and the task's settings, and any labels as `id2label` |
| `samples.json` | A few texts with their ids and outputs, to check a client against |
"""
_USAGE = """
In this folder, with `pip install onnxruntime tokenizers`:

```python
{program}

print(predict({text}))
```
"""


def write_client_files(
    folder: Path, task: Task, model: Model, engine: Engine, origin: dict[str, Any] | None
) -> None:
    """Add to a folder that holds the graphs, which `engine` runs, and our `config.json`."""
    own = read_json(folder / "config.json")
    known = origin["config.json"] if origin else _as_hugging_face(model)
    names = _head_settings(task)
    stale = (
        "architectures",
        "id2label",
        "label2id",
        "problem_type",
        "torch_dtype",
        "dtype",
        "transformers.js_config",
        "sbert_ce_default_activation_function",
    )
    write_json(folder / "config.json", {**{k: v for k, v in known.items() if k not in stale}, **names, **own})
    _write_settings(folder, task, model, origin)
    readme = _README.format(model_class=own["model_class"], task=task.name, limit=model.config.max_length)
    with _unlogged():
        write_json(
            folder / "samples.json", [sample for text in SAMPLES if (sample := _sample(task, engine, text))]
        )
        if program := snippet(task, "."):
            _check_snippet(folder, task, engine)
            readme += _USAGE.format(program=program, text=json.dumps(_prompt(task, SAMPLES[1])))
    (folder / "README.md").write_text(readme, encoding="utf-8")


def write_transformers_files(folder: Path, task: Task, model: Model, origin: dict[str, Any]) -> None:
    """Fill an empty folder with what transformers loads; an embedder's, sentence-transformers too."""
    own = _head_settings(task) | _learned_settings(task)
    write_checkpoint(folder, task.name, model, origin["config.json"], own)
    specification, hidden = (
        task.tokenizer.specification,
        task.hidden_ids if isinstance(task, Translate) else (),
    )
    added = [
        {**each, "special": each["special"] or each["id"] in hidden}
        for each in specification.get("added_tokens", [])
    ]
    write_whole(folder / "tokenizer.json", json.dumps(specification | {"added_tokens": added}).encode())
    _write_settings(folder, task, model, origin)
    if isinstance(task, Translate) and task.target_scores:
        (folder / "tokenizer.json").unlink()
        write_models(folder, task.tokenizer, task.target_tokenizer)
        marian = {"tokenizer_class": "MarianTokenizer", "clean_up_tokenization_spaces": task.cleans_spaces}
        write_json(folder / "tokenizer_config.json", origin["tokenizer_config.json"] | marian)
    if isinstance(task, Embed):
        write_embedder(folder, model.config.width, task.describe()["task_config"])
    if isinstance(task, SequenceTask) and any(task.prompts.values()):
        write_cross_encoder(folder, task.describe()["task_config"])


def _head_settings(task: Task) -> dict[str, Any]:
    activation = task.activation if isinstance(task, Score) else None
    return head_settings(task.name, task.label_names, isinstance(task, MultiLabel), activation)


def _learned_settings(task: Task) -> dict[str, Any]:
    """What the training data decided. transformers keeps keys that start with _, and we read them back."""
    if isinstance(task, Tag):
        return {"_word_rule": task.word_rule}
    if isinstance(task, Score) and task.offset:
        return {"_score_offset": task.offset}
    if isinstance(task, Translate) and task.length_ratio:
        learned = {"length_ratio": task.length_ratio, "sentence_language": task.sentence_language}
        # The base model's own tasks come with their prefixes and lengths, which would replace these.
        return {"_translation": learned, "prefix": task.prefix or None, "task_specific_params": None}
    return {}


def _write_settings(folder: Path, task: Task, model: Model, origin: dict[str, Any] | None) -> None:
    own = origin["tokenizer_config.json"] if origin else None
    settings = client_settings(task.tokenizer, own, task.max_length, model.config.segments > 1)
    if isinstance(task, Embed | SequenceTask):
        settings["truncation_side"] = task.truncation_side
    if isinstance(task, Translate):
        settings["clean_up_tokenization_spaces"] = task.cleans_spaces
    if isinstance(task, Continue) and task.chat_template:
        settings |= {"chat_template": task.chat_template, **(task.chat_variables or {})}
    write_json(folder / "tokenizer_config.json", settings)
    if isinstance(task, Continue) or (isinstance(task, Translate) and origin):
        write_json(folder / "generation_config.json", generation_config(task))


def _prompt(task: Task, text: str) -> Any:
    if task.texts_at_once == (2,):
        return text, SAMPLES[0]
    return f"{text} [MASK]" if task.name == "mlm" else text


def _check_snippet(folder: Path, task: Task, engine: Engine) -> None:
    """Run the README's program as a stranger would, with the files in the folder and a default session."""
    from numbaformer.export import ExportError

    program: dict[str, Any] = {}
    try:
        exec(snippet(task, str(folder)) or "", program)
        for text in (*SAMPLES, *_AWKWARD):
            ids = task.own_ids(text)
            if len(task.tokenizer.add_special_tokens(ids)[0]) + 2 > task.max_length:
                continue
            if (found := program["encode"](text)) != ids:
                raise ExportError(f"tokenizer.json gives {found} for {text!r}, where the model reads {ids}")
            if not task.generation or text == SAMPLES[1]:
                _compare(task, engine, _prompt(task, text), program["predict"](_prompt(task, text)))
    except (ExportError, InputError):
        raise
    except Exception as error:  # the libraries' errors have no common base
        raise ExportError(f"the program in the export's README fails: {error!r}") from None


def _compare(task: Task, engine: Engine, text: Any, found: Any) -> None:
    """What `generate.onnx` writes has been compared with the model already."""
    from numbaformer.export import ExportError

    if task.generation:
        return
    if isinstance(task, Embed):
        expected: Any
        [expected] = task.embeddings(engine, [text], [1])
        agrees = found.shape == expected.shape and abs(found - expected).max() <= 1e-3 * abs(expected).max()
    else:
        [details] = task.predict(engine, [composed(text) if isinstance(text, str) else text], [1])
        expected = details["masks"][0][0]["token"].strip() if task.name == "mlm" else details["prediction"]
        if isinstance(task, Tag):
            expected = [{key: entity[key] for key in entity if key != "confidence"} for entity in expected]
        is_number = isinstance(expected, float)
        agrees = math.isclose(found, expected, rel_tol=1e-3, abs_tol=1e-3) if is_number else found == expected
    if not agrees:
        raise ExportError(
            f"for {text!r}, the README's program gives {found!r:.200}, and the model {expected!r:.200}"
        )


def _as_hugging_face(model: Model) -> dict[str, Any]:
    """Clients choose how to feed a graph by its `model_type`. These have the same inputs as ours."""
    config, decodes = model.config, isinstance(model, Decodes)
    if isinstance(model, Translates) or (decodes and config.recurrence):
        return {}
    return {
        "model_type": "llama" if decodes else "bert",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads or config.heads,
        "head_dim": config.head_size,
        "num_hidden_layers": config.decoder_layers if decodes else config.encoder_layers,
        "max_position_embeddings": config.max_length,
        "bos_token_id": None,
    }


@contextmanager
def _unlogged() -> Iterator[None]:
    """A task's warnings about the samples, such as one cut short, would name lines that no user gave."""
    log = logging.getLogger("numbaformer.tasks")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _sample(task: Task, engine: Engine, text: str) -> dict[str, Any] | None:
    """None for a text that the model has no room for."""
    sample: dict[str, Any] = {"text": text, "input_ids": (ids := task.tokenizer.encode(text))}
    if len(ids) >= task.max_length or not (ids or task.generation):
        return None
    if task.generation:
        shown = (
            {"max_new_tokens": 8}
            if isinstance(task, Continue) or getattr(task, "start_id", None) is not None
            else {}
        )
        greedy = {
            "temperature": 0,
            "beams": 1,
            **({"chat": False} if isinstance(task, Continue) else {"prefix": ""}),
        }  # as generate.onnx
        return {
            **sample,
            **shown,
            "prediction": task.predict(engine, [text], [1], **shown, **greedy)[0]["prediction"],
        }
    if isinstance(task, Embed):
        return {**sample, "embedding": task.embeddings(engine, [text], [1])[0].tolist()}
    logits = engine.logits([ids])
    return (
        {**sample, "logits": logits[0].tolist()}
        if isinstance(task, SequenceTask)
        else {**sample, "argmax": logits.argmax(1).tolist()}
    )
