"""Translation: a `Seq2Seq` over one vocabulary for both languages, scored by BLEU and chrF."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.models import Seq2Seq
from numbaformer.search import Generation, Strategy, generate
from numbaformer.tasks import cache
from numbaformer.tasks.base import Engine, Plan, Prediction, Start, Task
from numbaformer.tasks.planner import Planner
from numbaformer.text.account import Account, list_lines
from numbaformer.text.batching import batch_by_length
from numbaformer.text.data import Data, Reading
from numbaformer.text.packing import Packer
from numbaformer.text.pairs import read_pairs, stream_pairs
from numbaformer.text.spool import Spool
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_SPARE_TOKENS = 10  # a translation may always be this much longer than `length_ratio` allows
_SHORT = 32  # tokens. Of longer sources fewer are translated together, which bounds the cache


@dataclass(frozen=True)
class Translate(Task):
    name = "translate"
    length_ratio: int  # the most tokens that a translation gets for each token of its source

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> Plan:
        planner = Planner(settings.with_defaults(label_smoothing=0.1), start, Seq2Seq, cls.name, folder)
        tokenizer, arrays = planner.tokenised(data, valid, partial(_tokenise, planner, data, valid))
        train, validation = _examples(arrays, "training"), _examples(arrays, "validation")
        planner.choose_recipe(train)
        model = Seq2Seq(planner.config(tokenizer.vocab_size), settings.seed)
        ratio = np.quantile(arrays["training ratios"], 0.999)
        task = cls(tokenizer, planner.max_length, max(2, math.ceil(ratio)))
        return planner.plan(task, model, (train, validation), f"{len(train):,} pairs")

    @property
    def generation(self) -> Generation:
        tokenizer = self.tokenizer
        return Generation(
            tokenizer.start_id, tokenizer.end_id, self.length_ratio, _SPARE_TOKENS, self.max_length
        )

    def describe(self) -> dict[str, Any]:
        ends = {"decoder_start_token_id": self.tokenizer.start_id, "eos_token_id": self.tokenizer.end_id}
        return {**super().describe(), **ends}

    def predict(
        self, engine: Engine, texts: Sequence[str], first: int = 1, /, **options: Any
    ) -> list[Prediction]:
        return self._translate(
            engine,
            [self.spelled(text).strip() for text in texts],
            range(first, first + len(texts)),
            **options,
        )

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        sources, references, lines = zip(*read_pairs(data, reading), strict=True)
        if missing := [line for line, reference in zip(lines, references, strict=True) if not reference]:
            log.warning(f"There is no reference for {list_lines(missing)}, which lowers the scores.")
        found = self._translate(engine, sources, lines, **options)
        return score([each["prediction"] for each in found], references)

    def _translate(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> list[Prediction]:
        self.check_options(options, "max_new_tokens", *(field.name for field in fields(Strategy)))
        strategy, tokenizer = Strategy(**options), self.tokenizer
        strategy.checked_limit(max_new_tokens)
        sources = tokenizer.encode_batch(texts)
        if long := [i for i, ids in enumerate(sources) if len(ids) > self.max_length]:
            raise InputError(
                f"too long to translate: {list_lines([lines[i] for i in long])}. The model reads at most "
                f"{self.max_length} tokens, not {len(sources[long[0]])}; split long lines into sentences"
            )
        filled = np.flatnonzero([bool(text) for text in texts])
        predictions, cut = [{"prediction": "", "confidence": 1.0} for _ in texts], []
        start, end = tokenizer.start_id, tokenizer.end_id

        def translate(batch: NDArray[np.int64]) -> None:
            rows = filled[batch].tolist()
            usual = [self.length_ratio * len(sources[i]) + _SPARE_TOKENS for i in rows]
            limits = [min(max_new_tokens or max(n, strategy.min_new_tokens), self.max_length) for n in usual]
            prefixes, batch_sources = [[start]] * len(rows), [sources[i] for i in rows]
            found = generate(
                engine,
                prefixes,
                batch_sources,
                limits=limits,
                end=end,
                strategy=strategy,
                keys=[lines[i] - 1 for i in rows],
            )
            for i, (tokens, log_prob, ended) in zip(rows, found, strict=True):
                confidence = math.exp(log_prob / (len(tokens) + ended))
                predictions[i] = {"prediction": tokenizer.decode(tokens), "confidence": confidence}
                if not ended:
                    cut.append(lines[i])

        lengths, most = [len(sources[i]) for i in filled], engine.rows_at_once // strategy.beams
        batches = batch_by_length(lengths, tokens=_SHORT * most, rows=most)
        engine.each(translate, batches[::-1])  # the slowest first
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


def _tokenise(planner: Planner, data: Data, valid: Data | None, writer: cache.Writer) -> Tokenizer:
    accounts = {"training": Account(data, "training"), "validation": Account(valid, "validation")}

    def read(source: Data, role: str) -> Iterator[tuple[str, str, int]]:
        account, reason = accounts[role], "one side is empty"
        for pair in stream_pairs(source, planner.reading, account):
            if pair[0] and pair[1]:
                yield pair
            else:
                account.left_out[reason].append(pair[2])
        if len(account.left_out.get(reason, ())) == account.rows:
            raise InputError(f"every {role} pair has an empty side")

    parts = planner.split_on_disk(read, data, valid, "pairs")
    tokenizer = planner.tokenizer(
        lambda: (text for pair in parts["training"] for text in pair[:2]), "sentences"
    )
    for role, pairs in parts.items():
        _write(pairs, tokenizer, planner.max_length, accounts[role], writer)
    planner.report(accounts.values(), "pairs")
    return tokenizer


def _write(
    pairs: Spool[tuple[str, str, int]],
    tokenizer: Tokenizer,
    max_length: int,
    account: Account,
    writer: cache.Writer,
) -> None:
    packer, role, frame = Packer(tokenizer), account.role, [tokenizer.start_id, tokenizer.end_id]
    for block in pairs.blocks():
        source_texts, target_texts, lines = zip(*block, strict=True)
        sources, read = packer.pack(source_texts, special_tokens=True)
        targets, written = packer.pack(target_texts)
        fits = np.maximum(read, written + 1) <= max_length
        if not fits.all():
            account.left_out[f"longer than --max-length {max_length}"].extend(np.array(lines)[~fits].tolist())
            sources, targets = sources[fits.repeat(read)], targets[fits.repeat(written)]
            read, written = read[fits], written[fits]
        edges = np.stack([written.cumsum() - written, written.cumsum()], 1).ravel()
        targets = np.insert(targets, edges, np.tile(frame, len(written)))
        writer.append_sequences(f"{role} sources", sources, read, tokenizer.vocab_size)
        writer.append_sequences(f"{role} targets", targets, written + 2, tokenizer.vocab_size)
        writer.append(f"{role} counts", written + 1)
        writer.append(f"{role} ratios", (written + 1 - _SPARE_TOKENS) / np.maximum(1, read))
    if not writer.count(f"{role} counts"):
        raise InputError(f"every {role} pair is longer than {max_length} tokens: raise --max-length")


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    sources, targets = (cache.sequences(arrays, f"{role} {side}") for side in ("sources", "targets"))
    return Examples(sources, targets, arrays[f"{role} counts"], arrays[f"{role} counts"])


TASK = Translate
