"""Named entities: a BIO tag for each word, read from its first sub-word."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.models import Encoder, Tagger
from numbaformer.models.encoder import UNSCORED
from numbaformer.tasks.base import Engine, Plan, Prediction, Start, Task, for_batches, log_softmax
from numbaformer.tasks.framing import room
from numbaformer.tasks.metrics import entity_scores
from numbaformer.tasks.planner import Planner
from numbaformer.text.account import Account
from numbaformer.text.conll import OUTSIDE, Sentence, as_bio, entities, read_conll
from numbaformer.text.data import Data, Reading
from numbaformer.text.labelled import distinct_labels, label_key
from numbaformer.text.words import UNSPACED, word_spans
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)


class Window(NamedTuple):
    """As much of a text as the model reads at once."""

    text: int  # which one
    ids: list[int]
    words: NDArray[np.int64]  # for each token, the word whose tag is read there, or UNSCORED


@dataclass(frozen=True)
class Tag(Task):
    name = "tag"
    labels: list[str]

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> Plan:
        planner, labels = Planner(settings, start, Encoder, cls.name, folder), list[str]()
        accounts = {"training": Account(data, "training"), "validation": Account(valid, "validation")}

        def read(source: Data, role: str) -> list[Sentence]:
            sentences = read_conll(source, planner.reading, accounts[role])
            labels[:] = labels or _labels_of(sentences, start)
            sentences = _respelled(sentences, labels, role)
            accounts[role].labels = Counter(kind for each in sentences for kind, _, _ in entities(each.tags))
            return sentences

        sentences, valid_sentences = planner.split(read, data, valid, "sentences")
        planner.report(accounts.values(), "sentences", "Entities")
        texts = ["".join(map(_spaced, _as_raw_words(sentence)[0].words)) for sentence in sentences]
        task = cls(planner.tokenizer(lambda: texts, "encoder"), planner.max_length, labels)
        train = task._examples(sentences)
        planner.choose_recipe(train, tuning_lr=2e-4)
        model = Tagger(
            planner.config(task.tokenizer.vocab_size, decoder_layers=0, segments=2), labels, settings.seed
        )
        return planner.plan(
            task,
            model,
            (train, task._examples(valid_sentences)),
            f"{len(sentences):,} sentences with {len(labels)} tags",
            lambda engine: ("f1", task._score(engine, valid_sentences)["f1"]),
        )

    def predict(
        self, engine: Engine, texts: Sequence[str], first: int = 1, /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        spans = [word_spans(text) for text in texts]
        words = [
            [self.spelled(text[start:end]) for start, end in own]
            for text, own in zip(texts, spans, strict=True)
        ]
        predictions = []
        for text, own, (tags, shares) in zip(texts, spans, self._tag(engine, words), strict=True):
            found = []
            for kind, word, stop in entities(tags):
                start, end, sure = own[word][0], own[stop - 1][1], float(shares[word:stop].mean())
                found.append(
                    {"text": text[start:end], "type": kind, "start": start, "end": end, "confidence": sure}
                )
            predictions.append({"prediction": found, "confidence": float(shares.min(initial=1))})
        return predictions

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        return self._score(engine, _respelled(read_conll(data, reading), self._tags, "evaluation"))

    @cached_property
    def _tags(self) -> list[str]:
        """A checkpoint's label with no prefix makes an entity of each word."""
        return [as_bio(label) or f"B-{label}" for label in self.labels]

    def _score(self, engine: Engine, sentences: Sequence[Sentence]) -> dict[str, Any]:
        raw, firsts = zip(*map(_as_raw_words, sentences), strict=True)
        tagged = self._tag(engine, [sentence.words for sentence in raw])
        found = [[tags[i] for i in own] for (tags, _), own in zip(tagged, firsts, strict=True)]
        return entity_scores([sentence.tags for sentence in sentences], found)

    def _tag(self, engine: Engine, texts: Sequence[Sequence[str]]) -> list[tuple[list[str], NDArray[Any]]]:
        """Each word's tag and its probability. A word that has no token is outside every entity."""
        windows = list(self._windows(texts))
        tagged = [([OUTSIDE] * len(words), np.ones(len(words))) for words in texts]

        def tag(rows: list[int], batch: list[Any]) -> None:
            chosen = np.concatenate([windows[i].words for i in rows]) != UNSCORED
            log_probs = log_softmax(engine.logits(batch, chosen))
            places = [
                (windows[i].text, word)
                for i in rows
                for word in windows[i].words.tolist()
                if word != UNSCORED
            ]
            for (text, word), best, share in zip(
                places, log_probs.argmax(1), np.exp(log_probs.max(1)), strict=True
            ):
                tagged[text][0][word], tagged[text][1][word] = self._tags[best], share

        for_batches(engine, [window.ids for window in windows], tag)
        return tagged

    def _examples(self, sentences: Sequence[Sentence]) -> Examples:
        raw, index = (
            [_as_raw_words(sentence)[0] for sentence in sentences],
            {t: i for i, t in enumerate(self._tags)},
        )
        answers = [np.array([*(index.get(tag, UNSCORED) for tag in each.tags), UNSCORED]) for each in raw]
        if not (windows := list(self._windows([sentence.words for sentence in raw]))):
            raise InputError("the model's vocabulary has no token for any word of the data")
        targets = [answers[window.text][window.words] for window in windows]  # UNSCORED picks the last answer
        counts = np.array([(each != UNSCORED).sum() for each in targets])
        return Examples.read_whole([window.ids for window in windows], targets, counts)

    def _windows(self, texts: Sequence[Sequence[str]]) -> Iterator[Window]:
        """Windows overlap by half. Each word is read in the one whose middle half holds it."""
        tokenizer, distinct, size = self.tokenizer, list(dict.fromkeys(chain(*texts))), room(self)
        one, two = tokenizer.encode_batch(["a", "a a"], special_tokens=False)
        spelled = (
            distinct if two == one + one else list(map(_spaced, distinct))
        )  # some tokenizers add the space
        tokens = dict(zip(distinct, tokenizer.encode_batch(spelled, special_tokens=False), strict=True))
        margin, lead = size // 4, int(tokenizer.is_characters)  # there a word's first token is that space
        for number, words in enumerate(texts):
            ids, owners = list[int](), list[int]()
            for place, word in enumerate(words):
                own = min(lead, len(tokens[word]) - 1)
                owners += [place if i == own else UNSCORED for i in range(len(tokens[word]))]
                ids += tokens[word]
            done = 0
            while done < len(ids):
                start = max(0, min(done - margin, len(ids) - size))
                stop = len(ids) if start + size >= len(ids) else start + size - margin
                framed, first, _ = tokenizer.frame(ids[start : start + size])
                read = np.full(len(framed), UNSCORED)
                read[first + done - start : first + stop - start] = owners[done:stop]
                yield Window(number, framed, read)
                done = stop


def _spaced(word: str) -> str:
    return word if re.match(f"[{UNSPACED}]", word) else f" {word}"


def _as_raw_words(sentence: Sentence) -> tuple[Sentence, list[int]]:
    """The sentence cut into words as raw text is, and where each of its own words now begins."""
    raw, firsts = Sentence([], []), []
    for word, tag in zip(*sentence, strict=True):
        firsts.append(len(raw.words))
        pieces = [word[start:end] for start, end in word_spans(word)] or [word]
        raw.words.extend(pieces)
        raw.tags.extend([tag, *[tag if tag == OUTSIDE else f"I{tag[1:]}"] * (len(pieces) - 1)])
    return raw, firsts


def _labels_of(sentences: Sequence[Sentence], start: Start | None) -> list[str]:
    """Labels that the start has too keep its order, so that its head goes on learning."""
    kinds = distinct_labels(tag[2:] for sentence in sentences for tag in sentence.tags if tag != OUTSIDE)
    if not kinds:
        raise InputError("every word of the training data is tagged O, so there is nothing to learn")
    labels = [OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]
    earlier = getattr(start and start.task, "labels", [])
    return list(earlier) if set(labels) <= set(earlier) else labels


def _respelled(sentences: list[Sentence], labels: Sequence[str], role: str) -> list[Sentence]:
    """The same sentences, with each tag in the labels' letter case."""
    spelled = {label_key(label[2:]): label[2:] for label in labels if label != OUTSIDE}
    kinds = {tag[2:] for sentence in sentences for tag in sentence.tags if tag != OUTSIDE}
    if unseen := sorted(kind for kind in kinds if label_key(kind) not in spelled):
        log.warning(f"The {role} data has the type(s) {', '.join(unseen):.200}, which the model cannot find.")
    names = {kind: spelled.get(label_key(kind), kind) for kind in kinds}
    return [Sentence(words, [tag[:2] + names.get(tag[2:], "") for tag in tags]) for words, tags in sentences]


TASK = Tag
