"""What a model computes for one text. Ordinary runs keep none of it, so a run of its own takes copies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops, reference
from numbaformer.core.layout import Paired, Sequences
from numbaformer.core.roles import Decodes, Encodes, Translates
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.inference import search
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.truncation import most_characters
from numbaformer.kernels import maths
from numbaformer.ops.attention import mask_rule
from numbaformer.tasks.base import Task, Text
from numbaformer.tasks.lm import Continue
from numbaformer.tasks.sequence import SequenceTask
from numbaformer.tasks.translate import Translate
from numbaformer.text.pieces import token_names
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import check_characters

Floats: TypeAlias = NDArray[np.float32]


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


def inspect(task: Task, model: Any, precision: str, text: Text, target: str | None) -> Inspection:
    if target is not None and not isinstance(model, Translates):
        raise InputError(f"only a translator takes a target, and this model's task is {task.name}")
    engine = _Listening(model, precision)
    ids = _read(task, engine, text)
    target_ids = _write(task, engine, ids, target) if isinstance(task, Translate) else []
    return inspect_ids(task, model, precision, ids, target_ids)


def inspect_ids(task: Task, model: Any, precision: str, ids: list[int], target_ids: list[int]) -> Inspection:
    run = _Watching(model.device, precision)
    states: dict[str, list[Floats]] = {"encoder": [], "decoder": []}
    model = copy(model)  # which shares its weights
    for name, kept in states.items():
        if hasattr(stack := getattr(model, name, None), "blocks"):
            setattr(model, name, _watched(stack, kept))
    encoder: list[Attention] = []
    if not isinstance(model, Encodes):
        states["decoder"].append(model.decode(run.tokens([ids])).numpy())
    else:
        memory = model.encode(run.tokens([ids]))
        states["encoder"].append(memory.numpy())
        encoder, run.own = run.own, []
        if isinstance(model, Translates):
            states["decoder"].append(model.decode(run.tokens([target_ids[:-1]]), memory).numpy())
    tokens, target_tokens = (token_names(task.tokenizer, each) for each in (ids, target_ids))
    return Inspection(
        list(ids), tokens, target_ids, target_tokens, encoder, run.own, run.cross, *states.values()
    )


class _Watching(Run):
    """Inference on one sequence, which keeps what goes into attention and what comes out."""

    def __init__(self, device: str, precision: str) -> None:
        super().__init__(device, precision)
        self.own: list[Attention] = []
        self.cross: list[Attention] = []

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        out = super().apply(function, args, kwargs)
        if function.__name__ == "self_attention":
            queries, pairs = np.split(args[0].numpy(), [out.width], axis=1)
            self.own.append(_in_heads(queries, pairs, out.numpy(), **kwargs))
        elif function.__name__ == "cross_attention":
            queries, memory, weight, *bias = args
            projected = weight(memory) if callable(weight) else ops.linear(memory, weight, *bias)
            self.cross.append(
                _in_heads(
                    queries.numpy(),
                    projected.numpy(),
                    out.numpy(),
                    kwargs["heads"],
                    scale=kwargs.get("scale"),
                )
            )
        return out


def _in_heads(queries: Floats, pairs: Floats, out: Floats, heads: int, **options: Any) -> Attention:
    keys, values = np.split(pairs, 2, axis=1)
    size, rule = queries.shape[1] // heads, mask_rule(options.get("causal", False), options.get("window"))
    q, k, v, gathered = (x.reshape(len(x), -1, size).swapaxes(0, 1) for x in (queries, keys, values, out))
    mask = maths.visible(np.arange(len(queries))[:, None], np.arange(len(keys)), *rule)
    bias = options.get("bias")
    added = bias and reference.position_bias(bias.table.numpy(), bias.buckets, *mask.shape)[0].astype(
        np.float32
    )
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


class _Listening(NativeEngine):
    """Notes the ids that a task asks logits for: a classifier, say, cuts a pair apart at its tab."""

    heard: Sequence[list[int]] = ()

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> Floats:
        lists = [ids if isinstance(ids, list) else list(map(int, ids)) for ids in sequences]
        self.heard = [*self.heard, *lists]
        return super().logits(sequences, chosen)


def _read(task: Task, engine: _Listening, text: Text) -> list[int]:
    """The ids that the model gets when it predicts from this text."""
    texts, is_prompt = [text] if isinstance(text, str) else list(text), isinstance(task, Continue)
    if len(texts) != 1 and (len(texts) != 2 or isinstance(engine.model, Decodes)):
        raise InputError(f"give one text, or to an encoder a pair; not {len(texts)} to a {task.name} model")
    if task.texts_at_once == (2,) and len(texts) == 1 and texts[0].count("\t") != 1:
        raise InputError(
            "this model takes a pair of texts: give the second with --pair, or in Python a tuple"
        )
    texts = [part if is_prompt else part.strip() for part in texts]
    if (longest := max(map(len, texts))) > most_characters(task):
        raise InputError(
            f"the text has {longest:,} characters, but the model reads at most {task.max_length:,} tokens"
        )
    prefix = task.prefix if isinstance(task, Translate) else ""
    encoded = [_encode(task.tokenizer, part and prefix + part, "text") for part in texts]
    ids, first, second = task.tokenizer.add_special_tokens(*encoded)
    ids = ids[: first + len(encoded[0])] if is_prompt else ids
    _check_length(task, len(ids), "text")
    if isinstance(task, SequenceTask):
        task.predict(engine, [text], [1])
        if len(engine.heard) > 1:  # a prompt or a pair's special tokens took it over the limit
            raise InputError(f"the text has more than the {task.max_length:,} tokens that the model reads")
    elif task.name == "mlm" and isinstance(text, str):
        with suppress(InputError):  # it has no mask to fill
            task.predict(engine, [text], [1])
    return engine.heard[0] if engine.heard else Paired(ids, second)


def _write(task: Translate, engine: NativeEngine, source: list[int], target: str | None) -> list[int]:
    """The target between its start and end tokens. By default it is the model's own greedy translation."""
    rule, opening = task.generation, task.opening
    if target is not None:
        ids = _encode(task.target_tokenizer, target.strip(), "target")
        _check_length(task, len(ids) + len(opening), "target")
        return [*opening, *ids, *rule.ends]
    limit = min(task.max_length, rule.length_ratio * len(source) + rule.spare_tokens)
    [found] = search.generate(
        engine, [opening[:1]], [source], limits=limit, end=rule.ends, constraints=rule.constraints
    )
    return [opening[0], *found.tokens, *rule.ends * found.ended]


def _encode(tokenizer: Tokenizer, text: str, name: str) -> list[int]:
    check_characters(text, f"the {name}")
    if not (ids := tokenizer.encode(text, special_tokens=False)):
        raise InputError(f"the {name} is empty")
    return ids


def _check_length(task: Task, tokens: int, name: str) -> None:
    if tokens > task.max_length:
        raise InputError(f"the {name} has {tokens:,} tokens, but the model reads at most {task.max_length:,}")
