"""Runs saved graphs in ONNX Runtime and compares them with the model, at shapes that were not traced."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbaformer.core.layout import Paired
from numbaformer.core.module import Module
from numbaformer.core.run import Run
from numbaformer.errors import Error
from numbaformer.export.graph import ExportError
from numbaformer.export.runner import MEMORY, Array, OnnxRows, Session
from numbaformer.export.tracing import Limits, Writer, call
from numbaformer.inference.logits import Logits, without
from numbaformer.inference.processors import Progress, logits_processors
from numbaformer.inference.scores import Candidates, best_candidates
from numbaformer.inference.search import Generation, generate

# (batch, length, a source's length). The last is longer than most attention windows.
_SHAPES = ((1, 1, 2), (4, 7, 5), (2, 70, 83))
_LOST = 0.8  # a share of the outputs' size. Unrelated outputs differ by 1.4


class Comparison(NamedTuple):
    """The graph's results and the model's, at the real tokens of one batch."""

    shape: tuple[int, ...]
    found: Array
    expected: Array


def verify(comparisons: Iterator[Comparison], tolerance: float) -> float:
    """The worst difference as a share of the largest output, if that is within `tolerance`."""
    worst = 0.0
    for shape, found, expected in comparisons:
        if not np.isfinite(expected).all():
            raise ExportError("the model's own output holds NaN or infinity, so no graph can be checked")
        if found.shape != expected.shape:
            raise ExportError(f"the graph gives shape {found.shape} where the model gives {expected.shape}")
        error = float(abs(found - expected).max() / max(abs(expected).max(), 1e-6))
        if not error <= tolerance:
            raise ExportError(
                f"on a batch of shape {shape}, the graph differs from the model by {error:.2g} "
                f"of the largest output, and {tolerance:g} is allowed"
            )
        worst = max(worst, error)
    return worst


def verify_quantised(comparisons: Iterator[Comparison]) -> float:
    """The same, for graphs that must only resemble the model. Random ids move more than real text does."""
    batches = list(comparisons)
    worst = verify(iter(batches), math.inf)
    error = sum(np.square(each.found - each.expected).sum() for each in batches)
    if error > _LOST**2 * sum(np.square(each.expected).sum() for each in batches):
        raise ExportError("once quantised, the graph's outputs hardly resemble the model's: use more bits")
    return worst


def compare_module(
    model: Module, session: Session, limits: Limits, width: int | None
) -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    pooled = len(next(iter(session.outputs.values()))) == 2
    for batch, length, _ in _SHAPES:
        inputs, mask = _batch(random, batch, length, limits)
        run = Run(model.device)
        feeds = {"attention_mask": mask}
        if width is None:
            sequences: list[Any] = _unpadded(inputs, mask)
            if "token_type_ids" in session.inputs:
                sequences = [Paired(ids.tolist(), 2) for ids in sequences]
                feeds["token_type_ids"] = (mask.cumsum(1) > 2).astype(np.int64)
            name, expected = "input_ids", call(model, run.tokens(sequences))
        else:
            inputs = random.standard_normal((*mask.shape, width), np.float32)
            name, expected = "inputs_embeds", call(model, run.tensor(_unpadded(inputs, mask)))
        found, *_ = _in_runtime(session.run, {name: inputs, **feeds})
        real = found[mask == 1] if not pooled and found.shape[:2] == mask.shape else found
        yield Comparison(mask.shape, real, expected.numpy())


def compare_language_model(model: Module, session: Session, limits: Limits) -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    for batch, length, _ in _SHAPES:
        ids, mask = _batch(random, batch, length, limits)
        expected = call(model, Run(model.device).tokens(_unpadded(ids, mask))).numpy()
        yield Comparison(mask.shape, _in_pieces(OnnxRows(session, batch), ids, mask), expected)


def compare_next_token(model: Module, session: Session, limits: Limits) -> Iterator[Comparison]:
    """For a graph that gives the logits after a piece's last token only. Its rows have no padding."""
    random = np.random.default_rng(0)
    for batch, length, _ in _SHAPES:
        ids = _batch(random, batch, length, limits)[0]
        logits = call(model, Run(model.device).tokens(list(ids))).numpy().reshape(*ids.shape, -1)
        rows = OnnxRows(session, batch)
        for start, stop in _pieces(ids.shape[1]):
            piece = ids[:, start:stop].copy()
            found = _in_runtime(rows.feed, piece, np.ones_like(piece))
            yield Comparison(ids.shape, found[:, -1], logits[:, stop - 1])


def compare_translator(
    model: Module, sessions: tuple[Session, Session], limits: tuple[Limits, Limits]
) -> Iterator[Comparison]:
    (encoder, decoder), random = sessions, np.random.default_rng(0)
    for batch, length, source_length in _SHAPES:
        sources, source_mask = _batch(random, batch, source_length, limits[0])
        targets, run = _batch(random, batch, length, limits[1])[0], Run(model.device)
        if encoder.feature_width is None:
            given = _unpadded(sources, source_mask)
            (memory,) = _in_runtime(encoder.run, encoder.feeds(sources, source_mask))
        else:
            given = list(random.standard_normal((*sources.shape, encoder.feature_width), np.float32))
            memory = _in_runtime(encoder.read, given).reshape(batch, -1, decoder.inputs[MEMORY][-1])
        expected = call(model, run.inputs(given), run.tokens(targets)).numpy()
        rows = OnnxRows(decoder, batch, (memory, source_mask))
        yield Comparison(targets.shape, _in_pieces(rows, targets, np.ones_like(targets)), expected)


def compare_generation(model: Module, session: Session, writer: Writer) -> Iterator[Comparison]:
    """What the graph writes must score as well as what the model would, ties and rounding aside."""
    rules = writer.rules
    steps = min(4, rules.max_length // 2)
    ids, mask = _batch(np.random.default_rng(0), 3, 7, Limits(session.vocab_size, rules.max_length - steps))
    mask[:, 0] |= ~mask.any(1)
    (sequences,) = _in_runtime(
        session.run, {"input_ids": ids, "attention_mask": mask, "max_new_tokens": np.array(steps)}
    )
    compare = _each_token if rules.sampling.beams == 1 else _whole_hypothesis
    for given, sequence in zip(_unpadded(ids, mask), sequences.tolist(), strict=True):
        written = sequence[ids.shape[1] if rules.start is None else 1 :]
        written = written[: next((i + 1 for i, token in enumerate(written) if token in rules.ends), None)]
        yield Comparison(mask.shape, *compare(model, given.tolist(), written, steps, writer))


def _each_token(
    model: Module, given: list[int], written: list[int], limit: int, writer: Writer
) -> tuple[Array, Array]:
    """The logit of each token that was written, and the best that the rules left there."""
    rules = writer.rules
    before, logits = _logits(model, given, written, rules)
    chosen, best = np.zeros((2, len(written)))
    for place, token in enumerate(written):
        scores = _processed(logits[place], before, written[:place], limit, rules)
        chosen[place], best[place] = scores[token], scores.max()
    return chosen, best


def _whole_hypothesis(
    model: Module, given: list[int], written: list[int], limit: int, writer: Writer
) -> tuple[Array, Array]:
    """The mean logit of what was written, and of what the model's own beam search writes."""
    rules = writer.rules
    prefixes, sources = ([given], None) if rules.start is None else ([[rules.start]], [given])
    search = partial(generate, end=rules.ends, sampling=rules.sampling, constraints=rules.constraints)
    [own] = search(writer.engine, prefixes, sources, limits=limit)
    theirs = written[:-1] if written[-1] in rules.ends else written

    def mean_logit(tokens: list[int]) -> Array:
        logits = _logits(model, given, [*tokens, 0], rules)[1]
        mean = logits[range(len(tokens)), tokens].sum() / max(1, len(tokens))
        return np.array([mean, abs(logits[0]).max()])  # the second gives the difference its scale

    return mean_logit(theirs), mean_logit(own.tokens)


def _logits(
    model: Module, given: list[int], written: list[int], rules: Generation
) -> tuple[list[int], Array]:
    """What the decoder starts from, and the logits from which each token was chosen."""
    run, before = Run(model.device), given if rules.start is None else [rules.start]
    texts = [[*before, *written[:-1]]] if rules.start is None else [given, [*before, *written[:-1]]]
    return before, call(model, *(run.tokens([text]) for text in texts)).numpy()[-len(written) :]


def _processed(row: Array, prefix: list[int], tokens: list[int], limit: int, rules: Generation) -> Array:
    """The logits that follow these new tokens, after the logits processors."""
    logits = Logits(_Known(row[None]), slice(None), len(row))
    progress = Progress(np.array([len(tokens)]), np.array([limit]), lambda: [prefix + tokens], lambda: [None])
    for process in logits_processors(rules.sampling, rules.ends, rules.constraints):
        process(logits, progress)
    [scores] = logits.whole()
    return scores if logits.withheld is None else without(scores, logits.withheld[0])


@dataclass
class _Known:
    """Scores that have been computed already."""

    values: Array

    def logits(self) -> Array:
        return self.values

    def candidates(self, count: int) -> Candidates:
        return best_candidates(self.values, count)


def open_graph(path: Path, is_brief: bool) -> Session:
    session: Session = _in_runtime(Session, path, None, is_brief)
    return session


def _in_runtime(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Error as error:
        raise ExportError(str(error)) from None
    except Exception as error:  # the runtime's errors have no common base of their own
        raise ExportError(f"ONNX Runtime cannot run the graph: {error}") from None


def _batch(random: np.random.Generator, batch: int, length: int, limits: Limits) -> tuple[Array, Array]:
    """Ids and their mask: a full row, then one with left padding and holes, right padding, an empty one."""
    length = min(length, limits.max_length)
    places, mask = np.arange(length), np.ones((batch, length), np.int64)
    mask[1:2], mask[2:3], mask[3:4] = (places > 1) & (places % 4 != 3), places < length // 2, 0
    return random.integers(limits.vocab_size, size=mask.shape), mask


def _unpadded(values: Array, mask: Array) -> list[Array]:
    return [row[real == 1] for row, real in zip(values, mask, strict=True)]


def _in_pieces(rows: OnnxRows, ids: Array, mask: Array) -> Array:
    """The real tokens' logits, through the cache."""
    pieces = [_in_runtime(rows.feed, ids[:, a:b].copy(), mask[:, a:b]) for a, b in _pieces(ids.shape[1])]
    return np.asarray(np.concatenate(pieces, axis=1)[mask == 1])


def _pieces(length: int) -> Iterator[tuple[int, int]]:
    """Half of the tokens, then one, then the rest."""
    return pairwise(sorted({0, length // 2, length // 2 + 1, length}))
