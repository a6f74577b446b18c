"""Runs an exported folder in ONNX Runtime, as an engine for the tasks. Nothing here needs Numba."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from numbaformer.core.layout import Integers, Sequences, pack, pack_rows, pack_segments
from numbaformer.data.patches import Patching
from numbaformer.errors import InputError
from numbaformer.inference.protocol import EncoderOutput, Source, Tokens
from numbaformer.inference.scope import IN_SCOPE, Scope
from numbaformer.inference.scores import Candidates, best_candidates
from numbaformer.machine import allowed_cores

__all__ = ["OnnxEngine", "open_engine"]

Array: TypeAlias = NDArray[Any]

GENERATE = "generate.onnx"
MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
DATA = "model.onnx_data"  # the weights that the graphs share
MEMORY = "encoder_hidden_states"
_FATAL_ONLY = 4  # every failure is raised as well, so the runtime's log would only repeat it


class Session:
    """One graph, loaded.

    A brief session computes straight from the mapped file, and so takes no memory for the weights. That is
    for float32 alone: a quantised product would be computed in another way than a default session's.
    """

    def __init__(self, path: Path, threads: int | None = None, is_brief: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or allowed_cores() or 0  # at 0 it counts the host's cores
        options.log_severity_level = _FATAL_ONLY
        # Search runs in NumPy between the graph's steps; threads that spin meanwhile only slow it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if _has_full_range_weights(path):
            options.add_session_config_entry("session.x64quantprecision", "1")
        if is_brief:
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            buffers = [] if is_brief else _lend_external_data(path, options)
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the runtime's errors have no common base of their own
            raise InputError(f"ONNX Runtime cannot load {path}: {error}") from None
        del buffers  # the runtime has copied them
        self.inputs: dict[str, list[Any]] = {value.name: value.shape for value in self._session.get_inputs()}
        self.outputs: dict[str, list[Any]] = {
            value.name: value.shape for value in self._session.get_outputs()
        }
        limits = self._session.get_modelmeta().custom_metadata_map
        self.vocab_size = int(limits.get("vocab_size", 2**31))
        self.max_length = int(limits.get("max_length", 2**31))
        features = self.inputs.get("input_features")  # spectrograms of one length, `[batch, width, frames]`
        self.feature_width: int | None = features[1] if features else None

    def run(self, feeds: dict[str, Array], outputs: list[str] | None = None) -> list[Array]:
        return list(self._session.run(outputs, feeds))

    def feeds(self, ids: Integers, mask: Integers, segments: Array | None = None) -> dict[str, Array]:
        """An encoder's inputs. `segments` has an entry for each real token."""
        types = np.zeros_like(ids)
        types[mask == 1] = 0 if segments is None else segments
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return {name: known[name] for name in self.inputs}

    def read(self, sequences: Sequences) -> Array:
        """An encoder's output, without its padding."""
        if "pixel_values" in self.inputs:
            [out] = self.run({"pixel_values": self._pixel_values(sequences)}, list(self.outputs)[:1])
            return out.reshape(-1, out.shape[-1])
        if self.feature_width is not None:
            [out] = self.run({"input_features": self._stack_features(sequences)})
            return out.reshape(-1, out.shape[2])
        if "inputs_embeds" in self.inputs:
            rows, mask = self._pad_rows(sequences)
            feeds = {"inputs_embeds": rows, "attention_mask": mask}
        else:
            ids, mask = self.pad(sequences, "sequences")
            feeds = self.feeds(ids, mask, pack_segments(sequences))
        [out] = self.run(feeds, list(self.outputs)[:1])
        return out if out.ndim == 2 else np.asarray(out[mask == 1])

    def check_length(self, positions: int) -> None:
        if positions > self.max_length:
            raise InputError(f"a sequence has {positions} positions, but max_length is {self.max_length}")

    def pad(self, sequences: Sequences, name: str) -> tuple[Integers, Integers]:
        """Ids and their mask, padded on the left, once they are known to fit the graph's tables."""
        ids, lengths = pack(sequences, name)
        limit = self.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= limit)]):
            raise InputError(f"token id {outside[0]} in {name} is outside the vocabulary: 0 to {limit - 1}")
        return self._pad_left(ids.astype(np.int64), lengths)

    def _stack_features(self, sequences: Sequences) -> Array:
        rows, lengths = pack_rows(sequences)
        if rows.shape[1] != self.feature_width or len(set(lengths.tolist())) > 1:
            raise InputError(f"this model reads spectrograms of one length, with {self.feature_width} bands")
        return np.ascontiguousarray(rows.reshape(len(lengths), -1, rows.shape[1]).transpose(0, 2, 1))

    def _pad_rows(self, sequences: Sequences) -> tuple[Array, Integers]:
        rows, lengths = pack_rows(sequences)
        width = self.inputs["inputs_embeds"][-1]
        if rows.shape[1] != width:
            raise InputError(f"this model reads rows of {width} floats, not rows of {rows.shape[1]}")
        return self._pad_left(rows, lengths)

    def _pixel_values(self, sequences: Sequences) -> Array:
        rows, lengths = pack_rows(sequences)
        _, channels, height, width = self.inputs["pixel_values"]
        patching = Patching(height, width, math.isqrt(rows.shape[1] // channels) or 1)
        if patching.features != rows.shape[1] or (lengths != patching.length).any():
            raise InputError(f"this model reads the patches of pictures of {width} by {height} pixels")
        return np.stack([patching.join(each).transpose(2, 0, 1) for each in np.split(rows, len(lengths))])

    def _pad_left(self, values: Array, lengths: Array) -> tuple[Array, Integers]:
        self.check_length(int(lengths.max(initial=0)))
        mask = np.arange(lengths.max(initial=1), 0, -1) <= lengths[:, None]
        padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
        padded[mask] = values
        return padded, mask.astype(np.int64)


def _lend_external_data(path: Path, options: Any) -> list[Array]:
    """Have the runtime copy the weights that lie beside a graph. The result must last until it has.

    It would otherwise map them for good, and a mapping changes or kills the process if it is overwritten.
    """
    files = (path.with_name(name) for name in (f"{path.name}_data", DATA))
    if (data := next(filter(Path.is_file, files), None)) is None:
        return []
    contents = np.memmap(data, np.uint8, "r")
    options.add_external_initializers_from_files_in_memory([data.name], [contents], [len(contents)])
    return [contents]


def _has_full_range_weights(path: Path) -> bool:
    """Whether ONNX Runtime's own quantiser wrote it, whose sums overflow on AVX2 without that option."""
    with suppress(OSError), path.open("rb") as file:
        return b"onnx.quantize" in file.read(64)
    return False


class OnnxRows:
    """Sequences that are being written, with their cache. `memory` is an encoder's output and its mask."""

    is_ragged = False

    def __init__(self, decoder: Session, rows: int, memory: tuple[Array, Array] | None = None) -> None:
        self._decoder, self._translating = decoder, memory is not None
        self._mask = np.zeros((rows, 0), np.int64)
        self._origins = np.arange(rows)
        self._logits = np.zeros((rows, 0), np.float32)
        self._past: dict[str, Array] = {}  # grows with each token
        self._sources: dict[str, Array] = {}  # stays as the first pass left it
        for name, shape in decoder.inputs.items():
            if name.startswith("past_key_values."):
                self._home(name)[name] = np.zeros((rows, shape[1], 0, shape[3]), np.float32)
        if memory is not None:
            self._sources[MEMORY] = memory[0]
            if "encoder_attention_mask" in decoder.inputs:
                self._sources["encoder_attention_mask"] = memory[1]

    def feed(self, ids: Integers, mask: Integers) -> Array:
        """Append `[rows, length]` tokens, and return their logits."""
        started = self._mask.shape[1] > 0
        self._mask = np.concatenate([self._mask, mask], axis=1)
        self._decoder.check_length(int(self._mask.sum(1).max()))
        feeds = {"input_ids": ids, **self._past, **self._sources}
        if self._translating:
            feeds["use_cache_branch"] = np.array([started])
        else:
            feeds["attention_mask"] = self._mask
        renewed = [
            name
            for name in feeds
            if name in self._past or (not started and name.startswith("past_key_values."))
        ]
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in renewed)]
        logits, *present = self._decoder.run(feeds, outputs)
        for name, values in zip(renewed, present, strict=True):
            self._home(name)[name] = values
        self._logits = logits[:, -1].copy()
        return logits

    def candidates(self, count: int) -> Candidates:
        return best_candidates(self._logits, count)

    def logits(self) -> Array:
        return self._logits.copy()

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self.extend(parents, np.asarray(tokens)[:, None])

    def extend(self, parents: Integers, chunks: list[list[int]] | Integers) -> None:
        if not np.array_equal(parents, np.arange(len(self._mask))):
            self._mask = self._mask[parents]
            self._past = {name: values[parents] for name, values in self._past.items()}
        if not np.array_equal(self._origins[parents], self._origins):  # beams mostly stay with their source
            self._origins = self._origins[parents]
            self._sources = {name: values[parents] for name, values in self._sources.items()}
        ids = np.asarray(chunks, np.int64)
        self.feed(ids, np.ones_like(ids))

    def _home(self, name: str) -> dict[str, Array]:
        return self._sources if ".encoder." in name else self._past


class OnnxEngine:
    """An exported model. For a translator, `session` is the decoder."""

    rows_at_once = 512

    def __init__(self, session: Session, encoder: Session | None = None) -> None:
        self.session, self.encoder = session, encoder
        self.vocab_size, self.max_length = session.vocab_size, session.max_length
        self._has_cache = "total_sequence_length" in session.inputs.get("attention_mask", ())

    def batch_scale(self, tokens: int) -> int:
        return 1

    def for_each_batch(self, work: Callable[["OnnxEngine", Any], None], batches: Sequence[Any]) -> None:
        for batch in batches:
            work(self, batch)

    def logits(self, sequences: Sequences, chosen: Array | None = None) -> Array:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""
        if "logits" not in self.session.outputs or self.encoder is not None:
            raise InputError("this export gives no logits from one text")
        if self._has_cache:
            ids, mask = self.session.pad(sequences, "sequences")
            rows: Array = OnnxRows(self.session, len(ids)).feed(ids, mask)[mask == 1]
        else:
            rows = self.session.read(sequences)
        return rows if chosen is None else rows[chosen]

    def logits_in_scope(self, sequences: Sequences, scope: Scope) -> Array:
        """The graph has the `scope` built in."""
        if IN_SCOPE not in self.session.outputs:
            raise InputError(f"config.json has a scope, but the graph has no output {IN_SCOPE}")
        feeds = self.session.feeds(*self.session.pad(sequences, "sequences"), pack_segments(sequences))
        return np.column_stack(self.session.run(feeds, ["logits", IN_SCOPE]))

    def embeddings(self, sequences: Sequences) -> Array:
        """The encoder's row for each token of the whole batch."""
        session = self.encoder or self.session
        if "last_hidden_state" not in session.outputs:
            raise InputError("this export gives logits and no vectors: use the model that it was made from")
        return session.read(sequences)

    def start(
        self, prefixes: Sequence[Tokens], sources: Sequence[Source] | None, steps: int, beams: int = 1
    ) -> OnnxRows:
        if self.encoder is None and not self._has_cache:
            raise InputError("this export is not a model that writes text")
        ids, mask = self.session.pad(prefixes, "prefixes")
        if not len(ids) or not mask[:, -1].all():
            raise InputError("there must be at least one prefix, and none may be empty")
        memory = None
        if self.encoder is not None:
            if sources is None or len(sources) != len(ids) or not mask.all():
                raise InputError("a translator needs a source for each prefix, and prefixes of one length")
            memory = _memory(self.encoder, sources)
        elif sources is not None:
            raise InputError("a language model takes no sources")
        rows = OnnxRows(self.session, len(ids), memory)
        rows.feed(ids, mask)
        return rows


def _memory(encoder: Session, sources: Sequence[Any]) -> tuple[Array, Array]:
    """The encoder's output, and its mask. Sources that are encoded already must have one length."""
    if isinstance(sources[0], EncoderOutput):
        rows = np.stack([source.rows for source in sources])
        return rows, np.ones(rows.shape[:2], np.int64)
    ids, mask = encoder.pad(sources, "sources")
    return encoder.run(encoder.feeds(ids, mask))[0], mask


def open_engine(
    folder: str | os.PathLike[str], threads: int | None = None, is_brief: bool = False
) -> OnnxEngine:
    """The model that `to_onnx` wrote. By default it has a thread for each core that it may use."""
    root = Path(folder)
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    if (root / ENCODER).is_file() and (root / DECODER).is_file():
        return OnnxEngine(*(Session(root / name, threads, is_brief) for name in (DECODER, ENCODER)))
    if not (root / MODEL).is_file():
        raise InputError(f"{root} holds neither {MODEL}, nor both {ENCODER} and {DECODER}")
    return OnnxEngine(Session(root / MODEL, threads, is_brief))
