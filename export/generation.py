"""`generate.onnx`: a search and its KV cache as a `Loop`, which writes what `predict` does.

It writes a token a turn. When a language model's text outgrows its context, the next turn starts again on the
newer half. An outer loop would be plainer, but ONNX Runtime packs no weight that is read two loops down.
"""

from collections.abc import Callable, Sequence

import numpy as np

from numbaformer.core.roles import Decodes, Translates
from numbaformer.core.tensor import Tensor
from numbaformer.export.beam_search import BeamSearch
from numbaformer.export.constraints import opening_text
from numbaformer.export.graph import Carried, Graph, Loop, Operand, State
from numbaformer.export.greedy_search import GreedySearch
from numbaformer.export.padding import END, Cache, Padding
from numbaformer.export.tracing import Source, Tracing, masked_ids
from numbaformer.inference.search import Generation

Search = GreedySearch | BeamSearch


class LoopCache(Cache):
    """The past is what the loop carries, unless its `switch` is False. A memory is projected before it."""

    def __init__(self, loop: Loop, ids: str, switch: str | None) -> None:
        super().__init__(loop.graph, switch)
        self.loop, self.ids = loop, ids  # any tensor with a row for each sequence, from before the loop
        self.keys: list[str] = []  # of the loop's state

    def extend(self, new: list[str], heads: int, head_size: int) -> list[str]:
        keys = [self._past(heads, head_size) for _ in new]

        def join() -> list[str]:
            pairs = zip(keys, new, strict=True)
            return [self.graph.node("Concat", self.loop.now[key], part, axis=2) for key, part in pairs]

        present = self.graph.choose(self.switch, join, lambda: self._copy(new)) if self.switch else join()
        self.loop.next.update(zip(keys, present, strict=True))
        return present

    def recall(self, project: Callable[[], list[str]], heads: int, head_size: int) -> list[str]:
        with self.loop.before():
            return project()

    def reorder(self, parents: str) -> None:
        for key in self.keys:
            self.loop.next[key] = self.graph.node("Gather", self.loop.next[key], parents)

    def _past(self, heads: int, head_size: int) -> str:
        """The key of one more value for the loop to carry, which is empty at first."""
        node = self.graph.node
        with self.loop.before():
            shape = node("Concat", node("Shape", self.ids, end=1), [heads, 0, head_size], axis=0)
            empty = node("ConstantOfShape", shape)
        self.keys.append(f"past/{len(self.keys)}")
        self.loop.carry(self.keys[-1], Carried(empty, np.float32, 4))
        return self.keys[-1]

    def _past_states(self, kinds: Sequence[str], units: int) -> dict[str, str]:
        keys = [self._past(1, units) for _ in kinds]
        return {key: self._switched(self.loop.now[key]) for key in keys}

    def _pass_on(self, name: str, state: str, units: int) -> None:
        self.loop.next[name] = state


def trace_generation(source: Source, rules: Generation) -> Graph:
    """A row's sequence is its prompt or the start token, what it wrote, and end tokens up to the longest."""
    run, model = Tracing(source), source.model
    assert isinstance(model, Decodes)
    graph, node = run.graph, run.graph.node
    given, ids, mask = masked_ids(run), "input_ids", "attention_mask"
    limits = _limits(graph, rules, node("ReduceSum", mask, [1]))
    search = (GreedySearch if rules.sampling.beams == 1 else BeamSearch)(graph, rules, limits)
    memory: list[Tensor] = []
    if isinstance(model, Translates):
        encoded = run.symbol(model.encode(given)).unpacked()
        padding = Padding(graph, search.for_each_row(mask))
        memory = [run.given_features(search.for_each_row(encoded.value), padding, encoded.width)]
        ids, mask = (node("Expand", each, node("Shape", limits)) for each in (rules.start, 1))

    opening = search.for_each_row(opening_text(graph, ids, mask, rules))
    state = {
        "text": Carried(opening, np.int64, 2),
        "context": Carried(search.for_each_row(node("ReduceSum", mask, [1])), np.int64, 2),  # tokens in view
        "count": Carried(0, np.int64, 0),  # of the new tokens
        **search.start(),
    }
    found = _write(run, model, memory, search, state)

    written = node("Slice", found["text"], node("Shape", opening, start=1), [END], [1])
    sequences = node("Concat", ids, search.result(found, written), axis=1)
    graph.output("sequences", sequences, ("batch_size", "total_sequence_length"), dtype=np.int64)
    graph.metadata = dict(run.limits._asdict(), beams=rules.sampling.beams)
    return graph


def _limits(graph: Graph, rules: Generation, lengths: str) -> str:
    """`[batch, 1]`: the most tokens that each text gets."""
    node, asked = graph.node, graph.option("max_new_tokens", 0)
    usual = node("Add", node("Mul", lengths, rules.length_ratio), rules.spare_tokens)
    usual = node("Max", usual, rules.sampling.min_new_tokens)
    limits = node("Where", node("Greater", asked, 0), asked, usual)
    return limits if rules.start is None else node("Min", limits, rules.max_length)


def _write(
    run: Tracing, model: Decodes, memory: list[Tensor], search: Search, state: State
) -> dict[str, str]:
    """Prefill the contexts, and decode until the search ends. Returns the state."""
    graph, node = run.graph, run.graph.node
    slides = not isinstance(model, Translates)  # whose limit is within its context
    window, mask = _in_view(graph, state["text"].first, state["context"].first)
    unread = {"new": Carried(window, np.int64, 2), "mask": Carried(mask, np.int64, 2)}
    if slides:
        unread["has_past"] = Carried([False], np.bool_, 1)

    with graph.loop({**state, **unread}) as loop:
        now, cache = loop.now, LoopCache(loop, window, loop.now.get("has_past"))
        padding = Padding(graph, now["mask"], node("Shape", now["new"], start=1), cache)
        hidden = model.decode(run.given_ids(now["new"], padding), *memory)
        last = node("Slice", run.symbol(hidden).value, [-1], [END], [1])
        logits = model.logits(run.given_features(last, Padding(graph, now["mask"]).pooled, hidden.width))

        step = search.step(loop, node("Squeeze", run.symbol(logits).value, [1]), logits.width)
        text = now["text"]
        if step.parents is not None:
            text = node("Gather", text, step.parents)
            cache.reorder(step.parents)
        loop.next |= {
            "text": node("Concat", text, step.tokens, axis=1),
            "context": node("Add", now["context"], 1),
            "count": node("Add", now["count"], 1),
            "new": step.tokens,
            "mask": node("Pad", now["mask"], [0, 0, 0, 1], 1),
        }
        if slides:
            loop.next |= _slid(graph, loop.next, search.rules.max_length)
        loop.goes_on = step.is_busy
    return {key: loop.results[key] for key in state}


def _in_view(graph: Graph, text: Operand, contexts: Operand) -> list[str]:
    """The last tokens of each row, as many as its context has, and their mask."""
    node = graph.node
    longest = node("Max", node("ReduceMax", contexts, keepdims=0), 1)
    window = node("Slice", text, node("Unsqueeze", node("Neg", longest), [0]), [END], [1])
    is_seen = node("LessOrEqual", node("Range", longest, 0, -1), contexts)
    return [window, graph.cast(is_seen, np.int64)]


def _slid(graph: Graph, state: dict[str, str], max_length: int) -> dict[str, str]:
    """If any row has outgrown its context, it keeps the newer half, and all the rows are read again."""
    node = graph.node
    fits = node("LessOrEqual", node("ReduceMax", state["context"], keepdims=0), [max_length])
    is_full = node("Greater", state["context"], max_length)
    context = node("Where", is_full, max(1, max_length // 2), state["context"])
    new, mask = graph.choose(
        fits,
        lambda: [node("Identity", state[key]) for key in ("new", "mask")],
        lambda: _in_view(graph, state["text"], context),
        np.int64,
    )
    return {"context": context, "new": new, "mask": mask, "has_past": fits}
