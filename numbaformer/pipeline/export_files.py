"""What an export holds for other programs: settings that they know, samples, and a README that is checked."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from numbaformer.core.roles import Decodes, Translates
from numbaformer.errors import InputError
from numbaformer.files import read_json, write_json
from numbaformer.models import Model
from numbaformer.notices import unlogged_tasks
from numbaformer.pretrained.vocabularies import client_settings
from numbaformer.pretrained.writer import HubSettings, still_true, write_checkpoint
from numbaformer.tasks.base import Engine, Program, Task, quoted
from numbaformer.tasks.common.files import FileTask
from numbaformer.text.calibration_texts import PAIRS, TEXTS
from numbaformer.text.tokenizer import normalizers

SAMPLES = "Why do we work?", "A warm film.", "你好，世界。"
_SHOWN = SAMPLES[1]  # in the README
# Clients go wrong on decomposed accents, on text that spells a special token, and on the spaces round marks.
_AWKWARD = "Zoe\u0308's cafe\u0301", "a [SEP] </s>", "@Ada,  in #北京!"
_OF_THEIR_WEIGHTS = "architectures", "dtype", "transformers.js_config"  # and not of these graphs

_TEXT_FILES = """\
| `*.onnx` | The graphs, over int64 `input_ids` and `attention_mask`: any batch size, up to {limit} tokens |
| `tokenizer.json`, `tokenizer_config.json` | Text to ids, special tokens included, and back |
| `config.json` | The shape and the task's settings, and any labels as `id2label` |
| `samples.json` | A few texts with their ids and outputs, to check a client against |
"""
_ROW_FILES = """\
| `model.onnx` | The graph, over float32 `inputs_embeds` and int64 `attention_mask`, up to {limit} rows long |
| `config.json` | The shape and the task's settings, and any labels as `id2label` |
"""
_DATA_FILE = "| `model.onnx_data` | The weights of every graph. Keep it beside them, under this name |\n"
_SCOPE = (
    "\nBeside `logits`, the graph gives `in_scope`, from 0 to 1. Under 0.5, a text fits none of the labels.\n"
)
_USAGE = """
In this folder, with `pip install {packages}`:

```python
{program}

print(predict({example}))
```
"""

# The README's program is this opening, then one of the two ways to run the graph, then the task's part.
_OPENING = """\
{imports}
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
{more_imports}
folder = Path({folder})
config = json.loads((folder / "config.json").read_bytes())
"""
_SESSION = 'session = InferenceSession(folder / "{graph}")\n'
_RUN_ON_TEXT = """\
tokenizer, options = Tokenizer.from_file(str(folder / "tokenizer.json")), {{}}
if hasattr(tokenizer, "compile"):  # from version 1.0 on. Either way, a literal [SEP] or </s> is to stay text
    tokenizer, options = tokenizer.compile(), {{"encode_special_tokens": True}}
else:
    tokenizer.encode_special_tokens = True


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False, **options).ids


def run_ids(ids, types=0):
    ids = np.array([ids], np.int64)
    inputs = {{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids + types}}
    wanted = inputs.keys() & {{each.name for each in session.get_inputs()}}
    return session.run(["{output}"], {{name: inputs[name] for name in wanted}})[0][0]


def run(ids):
    return run_ids([{ids}])


"""
_RUN_ON_ROWS = """

def run(rows):
    rows = np.array([rows], np.float32)
    inputs = {{"inputs_embeds": rows, "attention_mask": np.ones(rows.shape[:2], np.int64)}}
    return session.run(["{output}"], inputs)[0][0]


"""


def write_client_files(
    folder: Path, task: Task, model: Model, engine: Engine, origin: dict[str, Any] | None
) -> Callable[[], None]:
    """Add to a folder that holds the graphs, which `engine` runs, and our `config.json`.

    Returns the check of the README's program. It loads a graph too, so let go of the engine first.
    """
    ours, settings = read_json(folder / "config.json"), task.hub_settings()
    theirs = still_true(origin["config.json"]) if origin else _as_hugging_face(task, model)
    theirs = {name: value for name, value in theirs.items() if name not in _OF_THEIR_WEIGHTS}
    has_data = (folder / "model.onnx_data").exists()
    if has_data and (folder / "model.onnx").exists():
        theirs["transformers.js_config"] = {"use_external_data_format": {"model.onnx": True}}
    write_json(folder / "config.json", {**theirs, **settings.config, **ours})

    readme = f"# An ONNX export of a {ours['model_class']} (task: {task.name})\n\n"
    readme += "| File | Holds |\n| --- | --- |\n"
    program = task.client_program()
    usual_files = (_TEXT_FILES if task.reads_text else _ROW_FILES).format(limit=model.config.max_length)
    readme += program.files if program and program.files else usual_files
    readme += _DATA_FILE if has_data else ""
    readme += _SCOPE if task.known_scope else ""
    task.add_client_files(folder)
    with unlogged_tasks():  # whose warnings about the samples would name lines that no user gave
        if task.reads_text:
            _write_text_settings(folder, task, model, origin, _for_transformers_js(task, settings))
        if task.reads_text and not (program and program.files):
            write_json(folder / "samples.json", list(_samples(task, engine)))
        if program:
            check = program.check or partial(_compare_answers, task, list(_answers(task, engine)))
            readme += _USAGE.format(
                packages=" ".join(
                    ["onnxruntime", *[program.tokenizers] * task.reads_text, *program.packages]
                ),
                program=_source(task, program, "."),
                example=json.dumps(program.example or task.sample(_SHOWN)),
            )
    (folder / "README.md").write_text(readme, encoding="utf-8")
    return partial(_check_program, _source(task, program, str(folder)), check) if program else lambda: None


def calibration_ids(task: Task) -> list[list[int]]:
    if not task.reads_text or isinstance(task, FileTask):
        return []
    found = [task.encode(text).inputs for text in TEXTS]
    if 2 in task.texts_at_once:
        found += [task.encode_texts(pair).inputs for pair in PAIRS]
    return [ids if len(ids) <= task.max_length else ids[: task.max_length] for ids in found if ids]


def write_transformers_files(folder: Path, task: Task, model: Model, origin: dict[str, Any]) -> None:
    """Fill an empty folder with what transformers loads."""
    settings = task.hub_settings()
    write_checkpoint(folder, task.hub_head, model, origin["config.json"], settings)
    if task.reads_text:
        task.tokenizer.save(folder / "tokenizer.json")
        _write_text_settings(folder, task, model, origin, settings)
    task.add_hub_files(folder, model, origin)


def _write_text_settings(
    folder: Path, task: Task, model: Model, origin: dict[str, Any] | None, settings: HubSettings
) -> None:
    given = origin["tokenizer_config.json"] if origin else None
    usual = client_settings(task.tokenizer, given, task.max_length, model.config.segments > 1)
    write_json(folder / "tokenizer_config.json", {**usual, **settings.tokenizer})
    if settings.generation is not None:
        write_json(folder / "generation_config.json", settings.generation)


def _for_transformers_js(task: Task, settings: HubSettings) -> HubSettings:
    """It reads all of `tokenizer.json` under any class, but its generic one makes no `token_type_ids`."""
    steps = {step["type"] for step in normalizers(task.tokenizer.specification)}
    is_berts = steps - {"NFC"} == {"BertNormalizer"} and "[SEP]" in task.tokenizer.special_tokens
    if 2 not in task.texts_at_once or not is_berts:
        return settings
    return settings._replace(tokenizer={**settings.tokenizer, "tokenizer_class": "BertTokenizer"})


def _samples(task: Task, engine: Engine) -> Iterator[dict[str, Any]]:
    """Of the texts that the model has room for."""
    for text in SAMPLES:
        ids = task.tokenizer.encode(text)
        if len(ids) < task.max_length and (ids or task.generation):
            yield {"text": text, "input_ids": ids, **task.sample_outputs(engine, text, ids)}


def _source(task: Task, program: Program, folder: str) -> str:
    """The whole program. It needs only ONNX Runtime and, for text, the tokenizers library."""
    libraries = ["from tokenizers import Tokenizer"] * task.reads_text + list(program.libraries)
    opening = _OPENING.format(
        imports="\n".join(f"import {name}" for name in ("json", *program.imports)),
        more_imports="".join(f"{line}\n" for line in libraries),
        folder=quoted(folder),
    )
    if program.files:
        return opening + program.predict
    opening += _SESSION.format(graph="generate.onnx" if task.generation else "model.onnx")
    if not task.reads_text:
        return opening + _RUN_ON_ROWS.format(output=program.output) + program.predict
    special, first, _ = task.tokenizer.add_special_tokens([])
    ids = [*special[:first], "*ids", *(special[first:] if program.closes_text else ())]
    running = _RUN_ON_TEXT.format(output=program.output, ids=", ".join(map(str, ids)))
    return opening + running + program.predict


def _answers(task: Task, engine: Engine) -> Iterator[tuple[str, Any]]:
    """The texts that the model has room for, each with what the README's program must give, or None."""
    for text in (*SAMPLES, *_AWKWARD):
        if (
            task.reads_text
            and len(task.tokenizer.add_special_tokens(task.own_ids(text))[0]) + 2 > task.max_length
        ):
            continue
        example = task.sample(text)
        # What `generate.onnx` writes has been compared with the model already.
        yield text, None if task.generation or example is None else task.client_answer(engine, example)


def _compare_answers(task: Task, answers: list[tuple[str, Any]], program: dict[str, Any]) -> None:
    from numbaformer.export import ExportError

    for text, expected in answers:
        if task.reads_text and (found := program["encode"](text)) != (ids := task.own_ids(text)):
            raise ExportError(f"tokenizer.json gives {found} for {text!r}, where the model reads {ids}")
        example = task.sample(text)
        if task.generation and text == _SHOWN:
            program["predict"](example)
        elif expected is not None and not _agree(found := program["predict"](example), expected):
            raise ExportError(
                f"for {example!r}, the README's program gives {found!r:.200}, and the model {expected!r:.200}"
            )


def _check_program(source: str, check: Callable[[dict[str, Any]], None]) -> None:
    """Run the README's program as a stranger would, with the files in the folder and a default session."""
    from numbaformer.export import ExportError

    program: dict[str, Any] = {}
    try:
        exec(source, program)
        check(program)
    except (ExportError, InputError):
        raise
    except Exception as error:  # the libraries' errors have no common base
        raise ExportError(f"the program in the export's README fails: {error!r}") from None
    finally:
        program.clear()  # its session, which may hold a file open


def _agree(found: Any, expected: Any) -> bool:
    if isinstance(expected, np.ndarray):
        tolerance = 1e-3 * abs(expected).max()
        return bool(found.shape == expected.shape and abs(found - expected).max() <= tolerance)
    if isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=1e-3, abs_tol=1e-3)
    return bool(found == expected)


def _as_hugging_face(task: Task, model: Model) -> dict[str, Any]:
    """Clients choose how to feed a graph by its `model_type`. These have the same inputs as ours."""
    config, decodes = model.config, isinstance(model, Decodes)
    if isinstance(model, Translates) or (decodes and config.recurrence) or not task.reads_text:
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
