"""The run that turns op calls into nodes, and the inputs and outputs of each kind of graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Layout
from numbaformer.core.module import Module
from numbaformer.core.op import ONNX_RULES
from numbaformer.core.roles import Decodes, Translates
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.export.attention import cross_attention
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.packing import Packing
from numbaformer.export.padding import END, Cache, Padded, Padding
from numbaformer.export.rules import embed, embed_segments, loss, pool
from numbaformer.export.weights import Weights
from numbaformer.inference.protocol import Engine
from numbaformer.inference.scope import IN_SCOPE, Scope
from numbaformer.inference.search import Generation
from numbaformer.kernels.protocol import UNLIMITED, Buffer
from numbaformer.ops.pool import Pooling

_BATCH = ("batch_size", "sequence_length")
_SOURCES = ("batch_size", "encoder_sequence_length")


class Writer(NamedTuple):
    """How a model writes text, and the native engine that does so."""

    rules: Generation
    engine: Engine


class Limits(NamedTuple):
    """What a graph's embedding tables can take."""

    vocab_size: int = UNLIMITED
    max_length: int = UNLIMITED


class Traced(NamedTuple):
    graph: Graph
    limits: Limits


class Source(NamedTuple):
    """What each graph of an export is traced from."""

    model: Module
    opset: int
    weights: Weights


class Tracing(Run):
    """Carries out each op on a batch of one token, for its checks and its width, and emits its rule."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.model.device)
        self.graph, self.limits = Graph(source.opset, source.weights), Limits()
        config: Any = getattr(source.model, "config", None)
        if getattr(config, "recurrence", None):  # no table of positions will tell
            self.limits = Limits(max_length=config.max_length)
        self._traced: dict[Tensor | Tokens, Padded] = {}
        self._paddings: dict[Layout, Padding] = {}
        self._inside_op = False

    def given_ids(self, value: str, padding: Padding) -> Tokens:
        """`value` is `[batch, length]`, and any id may serve as its padding."""
        value = padding.pack(self.graph.node("Mul", value, padding.dense.new_mask))
        tokens = self.tokens([[0], []])  # the empty sequence keeps these rows from passing for pooled ones
        self._traced[tokens], self._paddings[tokens.layout] = Padded(value, padding), padding
        return tokens

    def given_features(self, value: str, padding: Padding, width: int) -> Tensor:
        tensor = self.tensor([np.zeros((0, width)), np.linspace(0.5, 1, width)[None]])
        self._traced[tensor], self._paddings[tensor.layout] = Padded(value, padding, width), padding
        return tensor

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._inside_op:
            return function(*args, **kwargs)
        if (rule := ONNX_RULES.get(function)) is None:
            raise ExportError(f"the op {function.__name__} has no ONNX rule")
        if isinstance(args[0], Tokens) and rule not in (embed, embed_segments):
            raise ExportError(
                f"{function.__name__} was given tokens; if the module takes vectors, pass input_width"
            )
        self._inside_op = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._inside_op = False
        if rule is loss:
            return result
        trace = self._traced_layer if rule is cross_attention else self.symbol
        operands, options = list(map(trace, args)), {name: trace(each) for name, each in kwargs.items()}
        value = rule(self.graph, *operands, **options)
        if isinstance(args[0], Tokens) and rule is embed:
            self.limits = self.limits._replace(vocab_size=min(self.limits.vocab_size, args[0].limit))
        self.limits = self.limits._replace(max_length=min(self.limits.max_length, result.layout.limit))
        if isinstance(value, Padded):  # the op has changed the sequences' lengths
            self._paddings[result.layout] = value.padding
            value = value.value
        elif result.layout not in self._paddings:
            self._paddings[result.layout] = operands[0].padding.pooled
        self._traced[result] = Padded(value, self._paddings[result.layout], result.width)
        return result

    def read(self, data: Buffer) -> NDArray[np.float32]:
        if not self._inside_op:
            raise ExportError(
                "the model reads a tensor's values, which a graph would freeze; use a custom_op"
            )
        return super().read(data)

    def finish(self, name: str, result: object, length: int | str = _BATCH[1]) -> Traced:
        """Finish the graph with `result` as its first output."""
        if not isinstance(result, Tensor):
            raise ExportError(f"the model must return one tensor, not {type(result).__name__}")
        value, padding, width = self.symbol(result).unpacked()
        if padding.is_pooled:
            self.graph.output(name, self.graph.node("Squeeze", value, [1]), (_BATCH[0], width), first=True)
        else:
            self.graph.output(name, value, (_BATCH[0], length, width), first=True)
        self.graph.metadata = {
            key: limit for key, limit in self.limits._asdict().items() if limit < UNLIMITED
        }
        return Traced(self.graph, self.limits)

    def symbol(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor | Tokens):
            return operand
        if operand not in self._traced:
            raise ExportError("the model makes a tensor or tokens from arrays, not by ops from its input")
        return self._traced[operand]

    def _traced_layer(self, operand: Any) -> Any:
        """A layer that an op calls emits its nodes wherever the op's rule calls it."""
        if not callable(operand):
            return self.symbol(operand)
        return lambda x: self.symbol(operand(next(key for key, each in self._traced.items() if each is x)))


def call(model: Module, *inputs: Tensor | Tokens) -> Any:
    """`model(*inputs)`. A module need not be callable, and its call may take anything."""
    forward: Any = model
    return forward(*inputs)


def trace_module(source: Source, input_width: int | None, pooling: Pooling | None) -> Traced:
    """One pass with no cache, from token ids or from rows of `input_width` floats."""
    run = Tracing(source)
    inputs = masked_ids(run) if input_width is None else _masked_rows(run, input_width)
    return trace_pass(run, source.model, inputs, pooling)


def trace_pass(run: Tracing, model: Module, inputs: Tensor | Tokens, pooling: Pooling | None) -> Traced:
    result = call(model, inputs)
    if pooling is not None and pooling.unpooled is None:  # a graph cannot tell where a prompt ends
        _sentence_embedding(run.graph, run.symbol(result), pooling)
    usual_name = "logits" if isinstance(inputs, Tokens) else "last_hidden_state"
    return run.finish(getattr(model, "output_name", usual_name), result)


def trace_with_scope(source: Source, scope: Scope) -> Traced:
    """A classifier, whose second output says how like its training data each text is."""
    run = Tracing(source)
    model: Any = source.model
    features = model.features(model.encode(masked_ids(run)))
    logits, node = model.head(features), run.graph.node

    x = node("LpNormalization", node("Squeeze", run.symbol(features).unpacked().value, [1]), axis=1)
    to_centres = node("Gemm", x, scope.weight, scope.bias, transB=1)
    along = node("MatMul", x, scope.directions.T)
    nearest = node("ReduceMin", to_centres, [1], keepdims=0)
    distance = node("Sub", nearest, node("ReduceSumSquare", along, [1], keepdims=0))
    logit = node("Mul", node("Sub", scope.limit, distance), scope.slope)
    run.graph.output(IN_SCOPE, node("Sigmoid", logit), _BATCH[:1])
    return run.finish("logits", logits)


def _sentence_embedding(graph: Graph, tokens: Padded, pooling: Pooling) -> None:
    node, features = graph.node, min(tokens.width, pooling.features or tokens.width)
    vectors = node("Squeeze", pool(graph, tokens, pooling.kind), [1])
    if pooling.normalise:
        vectors = node("LpNormalization", vectors, axis=1)
    if features < tokens.width:
        vectors = node("Slice", vectors, [0], [features], [1])
    graph.output("sentence_embedding", vectors, (_BATCH[0], features))


def trace_language_model(source: Source) -> Traced:
    """`attention_mask` covers the past as well as `input_ids`."""
    run = Tracing(source)
    return run.finish("logits", call(source.model, _ids_after_past(run)))


def trace_next_token(source: Source) -> Traced:
    """The same with the logits of the last place only, which spares a prompt the largest product."""
    run, model = Tracing(source), source.model
    assert isinstance(model, Decodes)
    hidden = model.decode(_ids_after_past(run))
    last, mask = (
        run.graph.node("Slice", value, [-1], [END], [1])
        for value in (run.symbol(hidden).value, "attention_mask")
    )
    features = run.given_features(last, Padding(run.graph, mask), hidden.width)
    return run.finish("logits", model.logits(features), length=1)


def _ids_after_past(run: Tracing) -> Tokens:
    graph = run.graph
    ids = graph.input("input_ids", np.int64, _BATCH)
    mask = graph.input("attention_mask", np.int64, ("batch_size", "total_sequence_length"))
    return run.given_ids(ids, Padding(graph, mask, graph.node("Shape", ids, start=1), Cache(graph)))


def trace_translator(source: Source, input_width: int | None) -> tuple[Traced, Traced]:
    """The decoder takes no mask of its own: its rows all have one length. So do sources of floats."""
    run, model = Tracing(source), source.model
    assert isinstance(model, Translates)
    inputs = masked_ids(run) if input_width is None else _input_features(run, input_width)
    memory = model.encode(inputs)
    encoder = run.finish("last_hidden_state", memory)
    if input_width is None and memory.layout is not inputs.layout:
        raise ExportError("encode must return a row for each source token, since the decoder takes its mask")

    run = Tracing(source)
    graph = run.graph
    ids = graph.input("input_ids", np.int64, _BATCH)
    states = graph.input("encoder_hidden_states", np.float32, (*_SOURCES, memory.width))
    if input_width is None:
        source_padding = Padding(graph, graph.input("encoder_attention_mask", np.int64, _SOURCES))
    else:
        source_padding = Padding(graph, _full_mask(graph, states))
    cache, length = Cache(graph, "use_cache_branch"), graph.node("Shape", ids, start=1)
    total = graph.node("Add", "past_length", length)
    mask = graph.node("Expand", 1, graph.node("Concat", graph.node("Shape", ids, end=1), total, axis=0))
    target = run.given_ids(ids, padding := Padding(graph, mask, length, cache))
    logits = model.logits(model.decode(target, run.given_features(states, source_padding, memory.width)))
    if not cache.layers["decoder"] and (not cache.layers["recurrent"] or "positions" in vars(padding)):
        raise ExportError("a translator needs a decoder layer, whose cache tells each token's position")
    with graph.first():  # only now is it known whether there is a cache to measure
        graph.alias("past_length", cache.past_length())
    graph.input("use_cache_branch", np.bool_, [1])
    return encoder, run.finish("logits", logits)


def masked_ids(run: Tracing) -> Tokens:
    ids, mask = (run.graph.input(name, np.int64, _BATCH) for name in ("input_ids", "attention_mask"))
    return run.given_ids(ids, Packing(run.graph, mask))


def _input_features(run: Tracing, width: int) -> Tensor:
    """A batch of spectrograms, as Hugging Face's feature extractors give it."""
    graph = run.graph
    features = graph.input("input_features", np.float32, ("batch_size", width, "frames"))
    rows = graph.node("Transpose", features, perm=[0, 2, 1])
    packing = Packing(graph, _full_mask(graph, rows))
    return run.given_features(packing.pack(rows), packing, width)


def _full_mask(graph: Graph, rows: str) -> str:
    return graph.node("Expand", 1, graph.node("Shape", rows, end=2))


def _masked_rows(run: Tracing, width: int) -> Tensor:
    """Anything may serve as padding, even NaN."""
    graph = run.graph
    rows = graph.input("inputs_embeds", np.float32, (*_BATCH, width))
    packing = Packing(graph, graph.input("attention_mask", np.int64, _BATCH))
    graph.reads_floats = True
    rows = graph.finite_where_padded(rows, Padded(rows, packing.dense))
    return run.given_features(packing.pack(rows), packing, width)
