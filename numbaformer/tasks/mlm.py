"""BERT's pre-training: predicting tokens that are hidden from the encoder."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from numbaformer.core.layout import Paired
from numbaformer.errors import InputError
from numbaformer.models import Encoder, MaskedLanguageModel
from numbaformer.models.encoder import UNSCORED
from numbaformer.search import best_candidates
from numbaformer.tasks.base import Engine, Plan, Prediction, Start, Task, in_batches, list_lines, log_softmax
from numbaformer.tasks.framing import room
from numbaformer.tasks.planner import Planner
from numbaformer.text.data import Data, Reading
from numbaformer.text.plain import read_plain
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

HIDDEN_SHARE, MASKED_SHARE, SWAPPED_SHARE = 0.15, 0.8, 0.1  # the last two are shares of the first
_MASK = re.compile(r"\[MASK\]|<mask>")
_CANDIDATES = 5
_TOKENS_AT_ONCE = 1024  # an export gives every token's logits


@dataclass(frozen=True)
class Masked(Examples):
    """Passages with no special tokens yet. Each epoch frames them, and hides other tokens of theirs."""

    tokenizer: Tokenizer = field(kw_only=True)
    pairs: bool = field(kw_only=True, default=False)  # whether half of them become two segments

    def draw(self, generator: np.random.Generator) -> tuple[list[Any], list[Any]]:
        tokenizer, inputs, targets = self.tokenizer, list[Any](), []
        stops = [ids[-1] for ids in tokenizer.encode_batch(list(".!?。！？"), special_tokens=False) if ids]
        seen = np.flatnonzero(np.bincount(np.concatenate(self.inputs)))
        for passage, count in zip(self.inputs, self.predictions, strict=True):
            places, fates = generator.choice(len(passage), count, replace=False), generator.random(count)
            shown, answers = np.array(passage), np.full(len(passage), UNSCORED)
            answers[places] = shown[places]
            shown[places[fates < MASKED_SHARE]] = tokenizer.mask_id
            swapped = places[fates >= 1 - SWAPPED_SHARE]
            shown[swapped] = generator.choice(seen, len(swapped))
            # Two segments meet where a sentence ends, which teaches the model what a pair looks like.
            ends = (
                np.flatnonzero(np.isin(passage[:-1], stops)) + 1
                if self.pairs and generator.random() < 0.5
                else ()
            )
            cuts = [generator.choice(ends)] if len(ends) else []
            ids, _, second = tokenizer.frame(*(part.tolist() for part in np.split(shown, cuts)))
            is_text = np.array(tokenizer.frame(*([-1] * len(part) for part in np.split(shown, cuts)))[0]) < 0
            inputs.append(Paired(ids, second))
            targets.append(np.full(len(ids), UNSCORED))
            targets[-1][is_text] = answers
        return inputs, targets


@dataclass(frozen=True)
class FillMasks(Task):
    name = "mlm"

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> Plan:
        planner = Planner(settings, start, Encoder, cls.name)

        def read(source: Data, role: str) -> list[str]:
            return _documents(read_plain(source, planner.reading))

        texts, valid_texts = planner.split(read, data, valid, "passages")
        task = cls(planner.tokenizer(texts, "encoder"), planner.max_length)
        size = max(task.tokenizer.mask_id + 1, task.tokenizer.vocab_size)
        train = task._examples(texts, pairs=start is None or start.model.config.segments > 1)
        planner.choose_recipe(train, dropout=0.0)
        model = MaskedLanguageModel(planner.config(size, decoder_layers=0, segments=2), settings.seed)
        return planner.plan(
            task, model, (train, task._examples(valid_texts)), f"{train.tokens.sum():,} tokens"
        )

    def predict(
        self, engine: Engine, texts: Sequence[str], first: int = 1, /, **options: Any
    ) -> list[Prediction]:
        """Each text with its masks filled, all in one pass. The rest of it stays as it was typed."""
        self.check_options(options)
        tokenizer, pieces = self.tokenizer, [_MASK.split(text) for text in texts]
        masked = [i for i, own in enumerate(pieces) if len(own) > 1]
        sequences = [self._with_masks(pieces[i]) for i in masked]
        if long := [
            i + first for i, ids in zip(masked, sequences, strict=True) if len(ids) > self.max_length
        ]:
            raise InputError(
                f"too long: {list_lines(long)}. The model reads at most {self.max_length} tokens"
            )
        if first == 1 and not masked and any(text.strip() for text in texts):
            raise InputError("there is no [MASK] to fill in the text")
        predictions: list[Prediction] = [
            {"prediction": text, "confidence": 1.0, "masks": []} for text in texts
        ]
        special = [index for index in tokenizer.special_tokens.values() if index < engine.vocab_size]
        for rows, batch in in_batches(sequences, _TOKENS_AT_ONCE):
            log_probs = log_softmax(engine.logits(batch, np.concatenate(batch) == tokenizer.mask_id))
            log_probs[:, special] = log_probs[:, tokenizer.vocab_size :] = -np.inf
            ranked = best_candidates(log_probs, min(_CANDIDATES, engine.vocab_size)).ids
            choices = iter(
                [{"token": self._spell(i), "probability": math.exp(row[i])} for i in ids]
                for ids, row in zip(ranked.tolist(), log_probs, strict=True)
            )
            for i in (masked[row] for row in rows):
                masks: list[Any] = [next(choices) for _ in pieces[i][1:]]
                filled = "".join(
                    best["token"] + text for [best, *_], text in zip(masks, pieces[i][1:], strict=True)
                )
                sure = min(best["probability"] for [best, *_] in masks)
                predictions[i] = {"prediction": pieces[i][0] + filled, "confidence": sure, "masks": masks}
        return predictions

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The same tokens are hidden every time."""
        self.check_options(options)
        examples = self._examples(_documents(read_plain(data, reading)))
        inputs, targets = examples.draw(np.random.default_rng(0))
        loss = right = 0.0
        for rows, batch in in_batches(inputs, _TOKENS_AT_ONCE):
            answers = np.concatenate([targets[i] for i in rows])
            log_probs, answers = (
                log_softmax(engine.logits(batch, answers != UNSCORED)),
                answers[answers != UNSCORED],
            )
            loss -= float(log_probs[np.arange(len(answers)), answers].sum(dtype=np.float64))
            right += int((log_probs.argmax(1) == answers).sum())
        count = int(examples.predictions.sum())
        return {"loss": loss / count, "accuracy": 100 * right / count}

    def _examples(self, texts: Sequence[str], pairs: bool = False) -> Masked:
        """A text that is too long becomes several passages of about one length."""
        size, passages = room(self, 1 + pairs), []
        for ids in self.tokenizer.encode_batch(texts, special_tokens=False):
            passages += np.array_split(np.array(ids, np.int32), -(-len(ids) // size)) if ids else []
        if not passages:
            raise InputError("the model's vocabulary has no token for any of the text")
        lengths = np.array([len(ids) for ids in passages])
        hidden = np.rint(HIDDEN_SHARE * lengths).astype(np.int64).clip(1)
        return Masked(passages, None, hidden, lengths, tokenizer=self.tokenizer, pairs=pairs)

    def _with_masks(self, pieces: Sequence[str]) -> list[int]:
        """A word's token includes the space before it, and so does a mask."""
        tokenizer = self.tokenizer
        texts = [text if tokenizer.is_characters else text.rstrip(" ") for text in pieces[:-1]]
        first, *others = tokenizer.encode_batch([*texts, pieces[-1]], special_tokens=False)
        return tokenizer.frame(first + [index for ids in others for index in (tokenizer.mask_id, *ids)])[0]

    def _spell(self, index: int) -> str:
        text = self.tokenizer.decode([index])
        return text.strip().removeprefix("##") or text


def _documents(lines: Sequence[str]) -> list[str]:
    return [line.strip() for line in lines if line.strip()]


TASK = FillMasks
