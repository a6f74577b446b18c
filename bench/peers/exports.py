"""The sides of `bench.races.exports`: any folder of ONNX graphs, in default sessions, from ids to results."""

import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from numbaformer.core.logits import log_softmax

Feeds = dict[str, Any]

# Signed weights are the fastest. Without VNNI they need a reduced range, or the runtime's sums overflow.
_QUANTISE = """
import sys
from pathlib import Path
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

exact, out = map(Path, sys.argv[1:])
has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
config = AutoQuantizationConfig.avx512(is_static=False, per_channel=True, reduce_range=not has_vnni)
for file in exact.glob("*.onnx"):
    ORTQuantizer.from_pretrained(exact, file.name).quantize(config, out, file_suffix="")
"""


def optimum_export(python: Path, name: str, task: str, out: Path) -> dict[str, Path]:
    """A folder for each precision. int8 is its dynamic quantisation with a scale for each output."""
    program, folders = python.with_name("optimum-cli"), {"float32": out / "float32", "int8": out / "int8"}
    if not folders["int8"].exists():
        subprocess.run(
            [program, "export", "onnx", "-m", name, "--task", task, folders["float32"]], check=True
        )
        for unmerged in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (folders["float32"] / unmerged).unlink(missing_ok=True)
        subprocess.run([python, "-c", _QUANTISE, *folders.values()], check=True)
    return folders


@cache
def _session(path: Path) -> Any:
    onnxruntime.set_default_logger_severity(3)
    return onnxruntime.InferenceSession(path)


def _run(path: Path, feeds: Feeds) -> Feeds:
    session = _session(path)
    known = {each.name for each in session.get_inputs() + session.get_overridable_initializers()}
    found = session.run(None, {name: feeds[name] for name in known & feeds.keys()})
    return dict(zip((each.name for each in session.get_outputs()), found, strict=True))


def padded(rows: list[list[int]]) -> Feeds:
    lengths = np.array([len(row) for row in rows])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = np.zeros_like(mask)
    ids[mask == 1] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def embed(folder: Path, feeds: Feeds) -> Any:
    found = _run(folder / "model.onnx", feeds)
    if "sentence_embedding" in found:
        return found["sentence_embedding"]
    sums = (feeds["attention_mask"][:, None].astype(np.float32) @ found["last_hidden_state"])[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def classify(folder: Path, feeds: Feeds) -> Any:
    return _run(folder / "model.onnx", feeds)["logits"].argmax(1)


def _no_past(path: Path, rows: int) -> Feeds:
    past = (each for each in _session(path).get_inputs() if each.name.startswith("past"))
    return {each.name: np.zeros((rows, each.shape[1], 0, each.shape[3]), np.float32) for each in past}


def translate(folder: Path, feeds: Feeds, limit: int = 64) -> Any:
    """T5's greedy translations. A folder with no `generate.onnx` gets the leanest loop in NumPy."""
    if (folder / "generate.onnx").exists():
        return _run(folder / "generate.onnx", feeds | {"max_new_tokens": np.array(limit)})["sequences"]
    decoder, rows = folder / "decoder_model_merged.onnx", len(feeds["input_ids"])
    memory = _run(folder / "encoder_model.onnx", feeds)["last_hidden_state"]
    given = {"encoder_hidden_states": memory, "encoder_attention_mask": feeds["attention_mask"]}
    given |= _no_past(decoder, rows)
    tokens, ended = [np.zeros(rows, np.int64)], np.zeros(rows, bool)
    while len(tokens) <= limit and not ended.all():
        is_first = len(tokens) == 1
        found = _run(decoder, given | {"input_ids": tokens[-1][:, None], "use_cache_branch": [not is_first]})
        tokens.append(np.where(ended, 1, found.pop("logits")[:, -1].argmax(1)))
        ended |= tokens[-1] == 1
        given |= _as_past({name: each for name, each in found.items() if is_first or "decoder" in name})
    return np.stack(tokens, 1)


def _as_past(present: Feeds) -> Feeds:
    return {name.replace("present", "past_key_values"): each for name, each in present.items()}


def write(folder: Path, feeds: Feeds, count: int = 64) -> Any:
    """`count` greedy tokens after one prompt."""
    if (folder / "generate.onnx").exists():
        found = _run(folder / "generate.onnx", feeds | {"max_new_tokens": np.array(count)})["sequences"]
        assert found.shape[1] == feeds["input_ids"].shape[1] + count, "it ended early"
        return found
    ids, past, seen = feeds["input_ids"], _no_past(folder / "model.onnx", 1), 0
    for _ in range(count):
        places = np.arange(seen, seen := ids.shape[1])[None]
        given = {"input_ids": ids[:, places[0]], "position_ids": places, "attention_mask": np.ones_like(ids)}
        found = _run(folder / "model.onnx", given | past)
        ids = np.hstack([ids, found.pop("logits")[:, -1:].argmax(2)])
        past = _as_past(found)
    return ids


def loss(folder: Path, feeds: Feeds) -> Any:
    """A language model's, on one window."""
    [ids] = feeds["input_ids"]
    given = feeds | _no_past(folder / "model.onnx", 1) | {"position_ids": np.arange(len(ids))[None]}
    [logits] = _run(folder / "model.onnx", given)["logits"]
    return -log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]].mean(keepdims=True)
