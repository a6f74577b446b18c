"""What a model computes for one text. Ordinary runs keep none of it, so a run of its own takes copies."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops, reference
from numbaformer.core.roles import Decodes, Encodes, Translates
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.data.inputs import checked_texts
from numbaformer.errors import InputError
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.passes import Floats
from numbaformer.inference.truncation import most_characters
from numbaformer.kernels import maths
from numbaformer.ops.attention import mask_rule
from numbaformer.tasks.base import Task
from numbaformer.text.pieces import token_names


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention. With rotary positions, the queries and the keys have been turned."""

    queries: Floats  # [heads, queries, head_size]
    keys: Floats  # [key_heads, keys, head_size]
    values: Floats  # [key_heads, keys, head_size]
    gathered: Floats  # [heads, queries, head_size]: the kernel's weights · values
    mask: NDArray[np.bool_]  # [queries, keys], True where a query may attend
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_size)
    bias: Floats | None = None  # [heads, queries, keys]

    @cached_property
    def weights(self) -> Floats:
        """`[heads, queries, keys]`. The kernel never holds this matrix, so it is worked out here."""
        weights = reference.attention_weights(
            self.queries[None], self.keys[None], self.mask, self.bias, scale=self.scale
        )
        return np.asarray(weights[0], np.float32)

    def mean_weights(self, heads: Sequence[int]) -> Floats:
        """`[queries, keys]`. It takes one head at a time, since all together may not fit in memory."""
        total, group = np.zeros(self.mask.shape), len(self.queries) // len(self.keys)
        for head in heads:
            queries, keys = self.queries[None, None, head], self.keys[None, None, head // group]
            bias = None if self.bias is None else self.bias[head]
            total += reference.attention_weights(queries, keys, self.mask, bias, scale=self.scale)[0, 0]
        return (total / len(heads)).astype(np.float32)


See: TypeAlias = Callable[[str, Callable[[], Attention]], None]
"""Called in each layer with the kind of attention, and a function that copies it before the layer returns."""


@dataclass(frozen=True, eq=False)
class Inspection:
    """Each list of `Attention` has one for each layer, and is empty if the model has none of that kind.

    A stack's states are `[tokens, width]`: the embeddings, and then what each layer gives, the last after
    any final norm. A translator's decoder reads every target token but the last.
    """

    ids: list[int]
    tokens: list[str]
    target_ids: list[int]
    target_tokens: list[str]
    encoder: list[Attention] = field(repr=False)
    decoder: list[Attention] = field(repr=False)
    cross: list[Attention] = field(repr=False)
    encoder_states: list[Floats] = field(repr=False)
    decoder_states: list[Floats] = field(repr=False)


def inspect(task: Task, model: Any, precision: str, example: Any, target: str | None) -> Inspection:
    [example, *others] = checked_texts([example], (1, 2)) if task.reads_text else task.checked([example])
    if others:
        raise InputError(f"give one file, not a folder of {1 + len(others):,}")
    if task.reads_text:
        check_texts(task, model, [example] if isinstance(example, str) else example)
    inputs = task.encode(example).inputs
    if len(inputs) > task.max_length:
        raise InputError(
            f"the text has {len(inputs):,} tokens, but the model reads at most {task.max_length:,}"
        )
    target_ids = task.target_ids(NativeEngine(model, precision), inputs, target)
    found: dict[str, list[Attention]] = {"encoder": [], "decoder": [], "cross": []}

    def see(kind: str, take: Callable[[], Attention]) -> None:
        found[kind].append(take())

    states = watch(model, precision, inputs, target_ids, see, every_state=True)
    seen = found["encoder"], found["decoder"], found["cross"], states["encoder"], states["decoder"]
    if not task.reads_text:  # its rows have no ids, and are named by their places
        return Inspection([], [str(place) for place in range(len(inputs))], [], [], *seen)
    tokens, target_tokens = (token_names(task.tokenizer, each) for each in (inputs, target_ids))
    return Inspection(list(inputs), tokens, target_ids, target_tokens, *seen)


def watch(
    model: Any, precision: str, ids: list[int], target_ids: list[int], see: See, every_state: bool = False
) -> dict[str, list[Floats]]:
    """Run one sequence. Returns each stack's last states, or with `every_state` those of all its layers."""
    run = _Watching(model.device, precision, see)
    states: dict[str, list[Floats]] = {"encoder": [], "decoder": []}
    model = copy(model)  # which shares its weights
    model.second_reading = None  # whose rows are a place later than the tokens that would name them
    for name, kept in states.items():
        if every_state and hasattr(stack := getattr(model, name, None), "blocks"):
            setattr(model, name, _watched(stack, kept))
    if not isinstance(model, Encodes):
        states["decoder"].append(model.decode(run.tokens([ids])).numpy())
        return states
    run.stack = "encoder"
    memory = model.encode(run.inputs([ids]))
    states["encoder"].append(memory.numpy())
    if isinstance(model, Translates):
        run.stack = "decoder"
        states["decoder"].append(model.decode(run.tokens([target_ids[:-1]]), memory).numpy())
    return states


class _Watching(Run):
    """Inference on one sequence, which shows what goes into attention and what comes out."""

    def __init__(self, device: str, precision: str, see: See) -> None:
        super().__init__(device, precision)
        self._see = see
        self.stack = "decoder"  # whose layers are running

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        out = super().apply(function, args, kwargs)
        if function.__name__ == "self_attention":
            self._see(self.stack, lambda: _self_attention(out, args[0], kwargs))
        elif function.__name__ == "cross_attention":
            self._see("cross", lambda: _cross_attention(out, args, kwargs))
        return out


def _self_attention(out: Tensor, projected: Tensor, options: dict[str, Any]) -> Attention:
    queries, pairs = np.split(projected.numpy(), [out.width], axis=1)
    return _in_heads(queries, pairs, out.numpy(), **options)


def _cross_attention(out: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Attention:
    queries, memory, weight, *bias = args
    pairs = weight(memory) if callable(weight) else ops.linear(memory, weight, *bias)
    return _in_heads(
        queries.numpy(), pairs.numpy(), out.numpy(), options["heads"], scale=options.get("scale")
    )


def _in_heads(queries: Floats, pairs: Floats, out: Floats, heads: int, **options: Any) -> Attention:
    keys, values = np.split(pairs, 2, axis=1)
    size, rule = queries.shape[1] // heads, mask_rule(options.get("causal", False), options.get("window"))
    q, k, v, gathered = (x.reshape(len(x), -1, size).swapaxes(0, 1) for x in (queries, keys, values, out))
    mask = maths.visible(np.arange(len(queries))[:, None], np.arange(len(keys)), *rule)
    added = None
    if bias := options.get("bias"):
        added = reference.position_bias(bias.table.numpy(), bias.buckets, *mask.shape)[0].astype(np.float32)
    return Attention(q, k, v, gathered, mask, options.get("scale"), added)


def _watched(stack: Any, inputs: list[Floats]) -> Any:
    """The same stack, but for noting what enters each block."""

    def watch(block: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(x: Tensor, *memory: Tensor) -> Tensor:
            inputs.append(x.numpy())
            return block(x, *memory)

        return call

    twin = copy(stack)
    twin.blocks = [watch(block) for block in stack.blocks]
    return twin


def check_texts(task: Task, model: Any, texts: Sequence[str]) -> None:
    if len(texts) != 1 and (len(texts) != 2 or isinstance(model, Decodes)):
        raise InputError(f"give one text, or to an encoder a pair; not {len(texts)} to a {task.name} model")
    if task.texts_at_once == (2,) and len(texts) == 1 and texts[0].count("\t") != 1:
        raise InputError(
            "this model takes a pair of texts: give the second with --pair, or in Python a tuple"
        )
    if isinstance(model, Encodes):  # only a prompt keeps the white space round it
        texts = [text.strip() for text in texts]
    if (longest := max(map(len, texts))) > most_characters(task):
        raise InputError(
            f"the text has {longest:,} characters, but the model reads at most {task.max_length:,} tokens"
        )
    if not all(task.tokenizer.encode_batch(texts, special_tokens=False)):
        raise InputError("the text is empty")
