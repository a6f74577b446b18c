"""Translation: a `Seq2Seq` over one vocabulary for both languages, scored by BLEU and chrF."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbaformer.errors import InputError
from numbaformer.models import Model, Seq2Seq
from numbaformer.models.engine import NativeEngine
from numbaformer.nn import Config
from numbaformer.search import Engine, Strategy, generate
from numbaformer.tasks.base import Plan, Prediction, Task, hold_out, list_lines
from numbaformer.text.batching import batch_by_length
from numbaformer.text.pairs import Data, Pair, Reading, read_pairs
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import RESERVED
from numbaformer.training.examples import Examples
from numbaformer.training.fit import planned_steps
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)


class Preset(NamedTuple):
    """A shape, and the recipe that suits it when there is plenty of data."""

    width: int
    heads: int
    ffn_width: int
    layers: int
    norm: str
    vocab_size: int
    batch_tokens: int
    lr: float
    warmup: int


# Pre-norm learns much faster in a run of a few thousand steps. `base` stays as the paper has it.
PRESETS = {
    "tiny": Preset(128, 4, 256, 4, "pre", vocab_size=10_000, batch_tokens=2048, lr=3e-3, warmup=400),
    "small": Preset(256, 4, 1024, 4, "pre", vocab_size=16_000, batch_tokens=2048, lr=1e-3, warmup=800),
    "base": Preset(512, 8, 2048, 6, "post", vocab_size=32_000, batch_tokens=4096, lr=5e-4, warmup=4000),
}
_SPARE_TOKENS = 10  # a translation may always be this much longer than `length_ratio` allows
_ROWS_AT_ONCE, _SOURCE_TOKENS_AT_ONCE = 512, 16_384  # counted over all beams; they bound the cache


@dataclass(frozen=True)
class Translate(Task):
    name = "translate"
    max_length: int
    length_ratio: int  # the most tokens that a translation gets for each token of its source

    @classmethod
    def plan(cls, data: Data, valid: Data | None, settings: Settings) -> Plan:
        if settings.preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {settings.preset!r}")
        preset = PRESETS[settings.preset]
        shape = {name: getattr(preset, name) for name in ("width", "heads", "ffn_width", "layers", "norm")}
        settings = settings.with_defaults(**shape, max_length=1024, label_smoothing=0.1)
        max_length = _config(settings, vocab_size=1).max_length  # a bad shape fails before the slow work
        reading, notes = Reading(settings.columns, settings.header, settings.encoding), []
        pairs = _complete(read_pairs(data, reading), "training")
        if valid is None:
            pairs, valid_pairs = hold_out(pairs, settings.seed)
            notes.append(f"Held out {len(valid_pairs):,} pairs for validation; --valid gives your own.")
        else:
            valid_pairs = _complete(read_pairs(valid, reading), "validation")
        tokenizer, settings = _tokenizer([text for pair in pairs for text in pair[:2]], settings, preset)
        train = _examples(pairs, tokenizer, max_length, "training")
        validation = _examples(valid_pairs, tokenizer, max_length, "validation")
        settings = _recipe(settings, preset, train)
        model = Seq2Seq(_config(settings, tokenizer.vocab_size), settings.seed)
        ratios = (train.predictions - _SPARE_TOKENS) / np.maximum(1, [len(ids) for ids in train.inputs])
        task = cls(tokenizer, max_length, max(2, math.ceil(np.quantile(ratios, 0.999))))
        size = sum(parameter.size for parameter in model.parameters().values())
        notes.append(
            f"Training {size / 1e6:.1f}M parameters on {len(train):,} pairs, with a vocabulary of "
            f"{tokenizer.vocab_size:,} and {train.steps_per_epoch(settings):,} steps an epoch."
        )
        return Plan(task, model, train, validation, settings, notes)

    def engine(self, model: Model, precision: str) -> Engine:
        if not isinstance(model, Seq2Seq):
            raise InputError(f"translation needs a Seq2Seq, not a {type(model).__name__}")
        return NativeEngine(model, precision)

    def predict(self, engine: Engine, texts: Sequence[str], **options: Any) -> list[Prediction]:
        return self._translate(engine, [text.strip() for text in texts], range(1, len(texts) + 1), **options)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        sources, references, lines = zip(*read_pairs(data, reading), strict=True)
        if missing := [line for line, reference in zip(lines, references, strict=True) if not reference]:
            log.warning(f"There is no reference for {list_lines(missing)}, which lowers the scores.")
        return score([found.text for found in self._translate(engine, sources, lines, **options)], references)

    def _translate(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> list[Prediction]:
        known = [field.name for field in fields(Strategy)]
        for name in options.keys() - known:
            raise InputError(f"there is no option {name!r}; there are max_new_tokens, {', '.join(known)}")
        strategy, tokenizer = Strategy(**options), self.tokenizer
        if max_new_tokens is not None and not max(1, strategy.min_new_tokens) <= max_new_tokens:
            raise InputError(f"max_new_tokens must be at least 1 and min_new_tokens, not {max_new_tokens}")
        sources = tokenizer.encode_batch(texts)
        if long := [i for i, ids in enumerate(sources) if len(ids) > self.max_length]:
            raise InputError(
                f"too long to translate: {list_lines([lines[i] for i in long])}. The model reads at most "
                f"{self.max_length} tokens, not {len(sources[long[0]])}; split long lines into sentences"
            )
        filled = np.flatnonzero([bool(text) for text in texts])
        predictions, cut = [Prediction("", 1.0)] * len(texts), []
        for batch in batch_by_length(
            [len(sources[i]) for i in filled],
            tokens=_SOURCE_TOKENS_AT_ONCE // strategy.beams,
            rows=_ROWS_AT_ONCE // strategy.beams,
        ):
            rows = filled[batch].tolist()
            usual = [self.length_ratio * len(sources[i]) + _SPARE_TOKENS for i in rows]
            limits = [min(max_new_tokens or max(n, strategy.min_new_tokens), self.max_length) for n in usual]
            prefixes, batch_sources = [[tokenizer.start_id]] * len(rows), [sources[i] for i in rows]
            found = generate(
                engine,
                prefixes,
                batch_sources,
                limits=limits,
                end=tokenizer.end_id,
                strategy=strategy,
                keys=rows,
            )
            for i, (tokens, log_prob, ended) in zip(rows, found, strict=True):
                confidence = math.exp(log_prob / (len(tokens) + ended))
                predictions[i] = Prediction(tokenizer.decode(tokens), confidence)
                if not ended:
                    cut.append(lines[i])
        if cut:
            log.warning(
                f"The translation of {list_lines(sorted(cut))} stopped at the limit (--max-new-tokens)."
            )
        return predictions


def score(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Cased corpus BLEU and chrF. The references' script decides how BLEU finds its words."""
    from sacrebleu.metrics import BLEU, CHRF

    text = "".join(references)

    def share(characters: str) -> float:
        return len(re.findall(f"[{characters}]", text)) / max(1, len(re.findall(r"\w", text)))

    unspaced = share("\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff")  # Thai to Burmese, Khmer, Japanese kana
    words = "char" if unspaced > 0.1 else "zh" if share("\u3400-\u9fff") > 0.1 else "13a"
    bleu = BLEU(tokenize=words, force=True)
    return {
        "bleu": min(100.0, bleu.corpus_score(list(translations), [list(references)]).score),
        "chrf": CHRF().corpus_score(list(translations), [list(references)]).score,
        "signature": str(bleu.get_signature()),
    }


def _complete(pairs: list[Pair], role: str) -> list[Pair]:
    if halves := [pair.line for pair in pairs if not (pair.source and pair.target)]:
        if len(halves) == len(pairs):
            raise InputError(f"every {role} pair has an empty side")
        log.warning(f"Left out {list_lines(halves)} of the {role} data: one side is empty.")
    return [pair for pair in pairs if pair.source and pair.target]


def _tokenizer(texts: list[str], settings: Settings, preset: Preset) -> tuple[Tokenizer, Settings]:
    if settings.tokenizer not in ("bpe", "characters"):
        if not Path(settings.tokenizer).exists():
            raise InputError(
                f"tokenizer must be bpe, characters or a file, but there is no {settings.tokenizer}"
            )
        if settings.vocab_size is not None:
            raise InputError("vocab_size applies to a learned vocabulary, not to a tokenizer from a file")
        return Tokenizer.load(settings.tokenizer), settings
    # A merge for every 380 characters of text leaves the rarest token enough examples to be learned.
    unmerged = RESERVED + len(set().union(*texts, " "))
    merges = max(500, min(sum(map(len, texts)) // 380, preset.vocab_size - unmerged))
    size = settings.vocab_size or unmerged + merges
    tokenizer = Tokenizer.learn(texts, size, characters=settings.tokenizer == "characters")
    return tokenizer, settings.with_defaults(vocab_size=size)


def _examples(pairs: list[Pair], tokenizer: Tokenizer, max_length: int, role: str) -> Examples:
    sources = tokenizer.encode_batch([pair.source for pair in pairs])
    targets = tokenizer.encode_batch([pair.target for pair in pairs], special_tokens=False)
    fits = [max(len(s), len(t) + 1) <= max_length for s, t in zip(sources, targets, strict=True)]
    if not any(fits):
        raise InputError(f"every {role} pair is longer than {max_length} tokens: raise --max-length")
    if long := [pair.line for pair, fit in zip(pairs, fits, strict=True) if not fit]:
        log.warning(f"Left out {list_lines(long)} of the {role} data: longer than --max-length {max_length}.")
    kept = [i for i, fit in enumerate(fits) if fit]
    return Examples(
        [np.array(sources[i], np.int32) for i in kept],
        [np.array([tokenizer.start_id, *targets[i], tokenizer.end_id], np.int32) for i in kept],
        np.array([len(targets[i]) + 1 for i in kept], np.int64),
    )


def _recipe(settings: Settings, preset: Preset, train: Examples) -> Settings:
    """The preset's recipe, scaled down for little data and short runs."""
    tokens = int(train.predictions.sum())
    if settings.batch_size is None:
        # Little data needs steps more than it needs large batches, so an epoch gets a hundred if it can.
        settings = settings.with_defaults(batch_tokens=min(preset.batch_tokens, max(256, tokens // 100)))
    steps_per_epoch = train.steps_per_epoch(settings)
    steps = planned_steps(settings, steps_per_epoch)
    # Smaller batches are noisier and wider layers more sensitive; both call for a lower rate.
    noise = min(1.0, tokens / steps_per_epoch / preset.batch_tokens) ** 0.5
    lr = preset.lr * max(noise, 0.33) * min(1.0, preset.width / (settings.width or preset.width))
    # Dropout slows learning, and pays for that only where the model has time to memorise its data.
    lengthy = steps / steps_per_epoch > 15 if steps else settings.minutes is None or len(train) < 10_000
    return settings.with_defaults(
        lr=float(f"{lr:.2g}"),
        warmup=min(preset.warmup, steps // 3 if steps else max(100, 4 * steps_per_epoch)),
        dropout=0.2 if lengthy and len(train) < 200_000 else 0.1,
    )


def _config(settings: Settings, vocab_size: int) -> Config:
    values = asdict(settings.with_defaults(dropout=0.0))
    shape = {name: values[name] for name in ("width", "heads", "ffn_width", "norm", "dropout", "max_length")}
    layers = values["layers"]
    return Config(vocab_size=vocab_size, encoder_layers=layers, decoder_layers=layers, **shape)


TASK = Translate
