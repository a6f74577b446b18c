"""Named entities: a BIO tag for each word, read from its first sub-word."""

import json
import logging
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import pack
from numbaformer.data import cache
from numbaformer.data.labels import Labels
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import in_blocks
from numbaformer.data.tags import OUTSIDE, Mark, Scheme, Sentence, as_bio, entities, entity_spans
from numbaformer.errors import InputError
from numbaformer.inference.passes import encoder_pass, log_probabilities
from numbaformer.inference.truncation import room, unknown_text
from numbaformer.models import Tagger
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.notices import with_notices
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.imitation import Entities, Imitation
from numbaformer.recipes.token_probe import TokenProbe
from numbaformer.tasks.base import (
    NO_EXAMPLES,
    Corpus,
    Dataset,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    View,
    WebTask,
)
from numbaformer.tasks.common.label_sets import kinds_of, settle_tags
from numbaformer.tasks.schemas.tagged import read_tagged
from numbaformer.tasks.views import Pass
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import composed
from numbaformer.text.words import (
    WordRule,
    adds_spaces,
    for_single_words,
    learn_word_rule,
    with_word_cuts,
    word_spans,
)
from numbaformer.training.examples import Examples
from numbaformer.training.metrics import entity_scores
from numbaformer.training.statistics import standard_error
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

_SENTENCES_AT_ONCE = 4096  # in evaluation
_WINDOWS_AT_ONCE = 4096

# For an export's README.
_PROGRAM = """\
def read(ids, size={room}):  # a row of logits for each id. Windows overlap by half
    rows = []
    while (done := len(rows)) < len(ids):
        start = max(0, min(done - size // 4, len(ids) - size))
        stop = len(ids) if start + size >= len(ids) else start + size - size // 4
        rows.extend(run(ids[start : start + size])[{first} + done - start : {first} + stop - start])
    return rows


def predict(text):
    text = unicodedata.normalize("NFC", text)
    logits, entities, place, before = read(encode(text)), [], 0, "O"
    for word in re.finditer(config["word_pattern"], text):
        count = len(encode(word[0]))  # a word's tag is read at its first token{lead_remark}
        tag = config["bio_tags"][logits[place{lead}].argmax()] if count else "O"
{inside_cluster}        if tag.startswith("I-") and tag[2:] == before[2:]:
            entities[-1]["end"] = word.end()
        elif tag != "O":
            entities.append({{"type": tag[2:], "start": word.start(), "end": word.end()}})
        place, before = place + count, tag
    return [{{"text": text[each["start"] : each["end"]], **each}} for each in entities]
"""
_INSIDE_CLUSTER = """\
        if re.compile({pattern}).match(text, word.start()):  # inside an emoji, say
            tag = "O" if before == "O" else "I" + before[1:]
"""


class Window(NamedTuple):
    """As much of a text as the model reads at once."""

    text: int  # which one
    ids: list[int]
    words: NDArray[np.int64]  # for each token, the word whose tag is read there, or IGNORE_INDEX


@dataclass(frozen=True)
class Tag(Task):
    name, model_class, tuning_lr = "tag", Tagger, 2e-4
    hub_head = HubHead("tag", "TOKEN_CLS")
    view = View("entities")
    own_options = ("probe",)

    labels: list[str]
    word_rule: dict[str, Any] = field(default_factory=lambda: WordRule.usual()._asdict())

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", with_word_cuts(self.tokenizer, self._rule))

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader, found = job.loader, dict[str, Any]()

        def sentences_of(data: Data, report: LoadReport) -> Iterator[Sentence]:
            sentences = loader.spool(read_tagged(data, loader.reading, report))
            if report.role == "training":
                found["labels"] = settle_tags(job, sentences, report)
                found["word_rule"] = _word_rule(job, sentences)
            report.labels = counts = Counter[str]()
            for sentence in _respelled(sentences, _bio_tags(found["labels"]), report.role):
                counts.update(kind for _, _, kind in entity_spans(sentence[1]))
                yield sentence

        parts = loader.split(sentences_of, "sentences", content=repr)
        rule = WordRule(**found["word_rule"])
        words = (_tagged_words(sentence, rule.pattern())[0] for sentence in parts["training"])
        texts = loader.spool("".join(_spaced(own, rule)) for own in words)
        return Corpus(parts, lambda: texts, found, "sentences", "Entities")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task = cls(tokenizer, job.max_length, **corpus.fields)
        for role, sentences in corpus.parts.items():
            for block in sentences.blocks():
                task._write(block, writer, role)
            if not writer.count(role):
                raise InputError(f"the model's vocabulary has no token for any word of the {role} data")
        # F1 is measured on the sentences themselves, as `evaluate` measures it.
        kept = json.dumps([len(corpus.parts["training"]), list(corpus.parts.get("validation", ()))])
        writer.append("sentences", np.frombuffer(kept.encode(), np.uint8))
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train = _examples(arrays, "training")
        count, validation = json.loads(arrays["sentences"].tobytes())
        targets = train.targets or ()
        tags = ["" if tag == OUTSIDE else tag for tag in (*self.tags, OUTSIDE)]  # the last is IGNORE_INDEX's
        first = next((i for i in range(min(100, len(train))) if any(tags[t] for t in targets[i])), 0)

        def selection_metric(engine: Engine) -> ValidationResult:
            f1 = self._score(engine, validation, Counter())["f1"]
            count = sum(len(entity_spans(marks)) for _, marks in validation)
            return ValidationResult("f1", f1, standard_error(f1, count) if job.loader.valid is None else 0.0)

        return Dataset(
            train,
            _examples(arrays, "validation"),
            f"{count:,} sentences with {len(self.labels)} tags",
            shown(self.tokenizer, train.inputs[first], [tags[t] for t in targets[first]]),
            selection_metric,
            recipe=TokenProbe(self.tags),
        )

    def imitation(self) -> Imitation:
        return Entities()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "word_pattern": self._pattern, "bio_tags": self.tags}

    @cached_property
    def cluster_pattern(self) -> str | None:
        """Matches inside a grapheme cluster, if this tagger's words may start there."""
        return None if self._rule.extenders else self._rule.inside_cluster()

    def own_ids(self, text: str) -> list[int]:
        words = re.findall(self._pattern, composed(text))
        return list(chain.from_iterable(map(self._tokens_of([words]).__getitem__, words)))

    def predict(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        spans = [word_spans(text, self._pattern) for text in texts]
        words = [
            [composed(text[start:end]) for start, end in own] for text, own in zip(texts, spans, strict=True)
        ]
        tokens = self._tokens_of(words)
        sequences = [list(chain.from_iterable(tokens[word] for word in own)) for own in words]
        notices = unknown_text(self, texts, sequences)
        tagged = self._tag(engine, words, tokens)
        predictions = []
        for text, own, (tags, probabilities) in zip(texts, spans, tagged, strict=True):
            self._keep_clusters_whole(text, own, tags)
            found = []
            for kind, word, stop in entities(tags):
                start, end, sure = own[word][0], own[stop - 1][1], float(probabilities[word:stop].mean())
                found.append(
                    {"text": text[start:end], "type": kind, "start": start, "end": end, "confidence": sure}
                )
            predictions.append({"prediction": found, "confidence": float(probabilities.min(initial=1))})
        return list(map(with_notices, predictions, notices))

    def passes(self, engine: Engine, texts: Sequence[str], answer: str | None) -> list[Pass]:
        """It tokenises word by word, and tags whole words, so each token's place is its word's."""
        if len(texts) == 2 or answer is not None:
            return super().passes(engine, texts, answer)
        [text] = texts
        spans = word_spans(text, self._pattern)
        words = [composed(text[start:end]) for start, end in spans]
        tokens = self._tokens_of([words])
        ids = [token for word in words for token in tokens[word]]
        offsets = [span for span, word in zip(spans, words, strict=True) for _ in tokens[word]]
        return [Pass(self.among_special_tokens([ids], offsets).placed())]

    def _keep_clusters_whole(self, text: str, spans: list[tuple[int, int]], tags: list[str]) -> None:
        """A word that starts inside a grapheme cluster goes with the word before it."""
        if text.isascii() or not self.cluster_pattern:
            return
        is_inside = re.compile(self.cluster_pattern).match
        for i in range(1, len(spans)):
            if is_inside(text, spans[i][0]):
                tags[i] = OUTSIDE if tags[i - 1] == OUTSIDE else f"I{tags[i - 1][1:]}"

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report = LoadReport(data, "evaluation")
        sentences = read_tagged(data, reading, report)
        noticed = Counter[str]()
        scores = self._score(engine, _respelled(sentences, self.tags, "evaluation"), noticed)
        report.warn()
        for message, count in noticed.items():
            log.warning(f"{count:,} sentence(s) of the evaluation data: {message}")
        return scores

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        word_rule = files.settings.get("_word_rule", WordRule.usual()._asdict())
        return {"max_length": files.max_length, "labels": files.labels(), "word_rule": word_rule}

    def hub_settings(self) -> HubSettings:
        return super().hub_settings()._replace(learned={"_word_rule": self.word_rule})

    def client_program(self) -> Program:
        pattern, has_space_token = self.cluster_pattern, self.tokenizer.is_characters
        source = _PROGRAM.format(
            room=room(self),
            first=self.tokenizer.add_special_tokens([])[1],
            lead=" + min(1, count - 1)" if has_space_token else "",
            lead_remark=" after the space" if has_space_token else "",
            inside_cluster=_INSIDE_CLUSTER.format(pattern=ascii(pattern)) if pattern else "",
        )
        return Program(source, ["re", "unicodedata"])

    def web_task(self) -> WebTask:
        tokenizer = self._word_tokenizer
        settings = {
            "tags": self.tags,
            "word_pattern": self._pattern,
            "cluster_pattern": self.cluster_pattern,
            "unspaced_pattern": None if adds_spaces(tokenizer) else f"[{self._rule.unspaced}]",
            "markers": [] if self._rule.groups_posts else tokenizer.markers,
            "lead": int(self.tokenizer.is_characters),
        }
        return WebTask("tag", settings, tokenizer=tokenizer)

    def client_answer(self, engine: Engine, example: str) -> Any:
        found = super().client_answer(engine, example)
        return [{key: entity[key] for key in entity if key != "confidence"} for entity in found]

    @cached_property
    def tags(self) -> list[str]:
        return _bio_tags(self.labels)

    @cached_property
    def _rule(self) -> WordRule:
        return WordRule(**self.word_rule)

    @cached_property
    def _pattern(self) -> str:
        return self._rule.pattern(self.tokenizer.markers)

    @cached_property
    def _word_tokenizer(self) -> Tokenizer:
        return for_single_words(self.tokenizer, self._rule)

    def _score(self, engine: Engine, sentences: Iterable[Sentence], noticed: Counter[str]) -> dict[str, Any]:
        """What `predict` finds in each text, against what the data marks. It counts the notices too."""
        truth, found = list[list[Mark]](), list[list[Mark]]()
        for block in in_blocks(sentences, _SENTENCES_AT_ONCE):
            truth += [entity_spans(marks) for _, marks in block]
            for each in self.predict(engine, [text for text, _ in block], ()):
                noticed.update(notice["message"] for notice in each.get("notices", ()))
                found.append(
                    [(entity["start"], entity["end"], entity["type"]) for entity in each["prediction"]]
                )
        return entity_scores(truth, found)

    def _tag(
        self, engine: Engine, texts: Sequence[Sequence[str]], tokens: dict[str, list[int]]
    ) -> list[tuple[list[str], NDArray[Any]]]:
        """Each word's tag and its probability. A word that has no token is outside every entity."""
        tagged = [([OUTSIDE] * len(words), np.ones(len(words))) for words in texts]

        for windows in in_blocks(self._windows(texts, tokens), _WINDOWS_AT_ONCE):
            choices = encoder_pass(engine, [each.ids for each in windows], partial(_choices, engine, windows))
            for window, own in zip(windows, choices, strict=True):
                tags, probabilities = tagged[window.text]
                for word, best, probability in own:
                    tags[word], probabilities[word] = self.tags[best], probability
        return tagged

    def _write(self, sentences: Sequence[Sentence], writer: cache.Writer, role: str) -> None:
        words, tags = zip(*(_tagged_words(sentence, self._pattern) for sentence in sentences), strict=True)
        index = {tag: i for i, tag in enumerate(self.tags)}
        for tag in self.tags:  # a base model may have only I- tags
            if tag.startswith("I-"):
                index.setdefault(f"B{tag[1:]}", index[tag])
        answers = [
            np.array([*(index.get(tag, IGNORE_INDEX) for tag in own), IGNORE_INDEX], np.int16) for own in tags
        ]
        if windows := list(self._windows(words, self._tokens_of(words))):
            # A token with no word has IGNORE_INDEX, which picks the last of the answers.
            targets = [answers[window.text][window.words] for window in windows]
            sequences = [window.ids for window in windows]
            writer.append_sequences(role, *pack(sequences), self.tokenizer.vocab_size)
            writer.append(f"{role} tags", np.concatenate(targets))
            writer.append(f"{role} counts", np.array([(each != IGNORE_INDEX).sum() for each in targets]))

    def _tokens_of(self, texts: Sequence[Sequence[str]]) -> dict[str, list[int]]:
        """Each word's, as it has them after a space."""
        tokenizer, distinct = self._word_tokenizer, list(dict.fromkeys(chain(*texts)))
        markers = [] if self._rule.groups_posts else tokenizer.markers
        spelled = distinct if adds_spaces(tokenizer) else _spaced(distinct, self._rule, markers)
        return dict(zip(distinct, tokenizer.encode_batch(spelled, special_tokens=False), strict=True))

    def _windows(self, texts: Sequence[Sequence[str]], tokens: dict[str, list[int]]) -> Iterator[Window]:
        """Windows overlap by half. Each word is read in the one whose middle half holds it."""
        tokenizer, size = self.tokenizer, room(self)
        margin = size // 4
        lead = int(tokenizer.is_characters)  # among characters, a word's first token is the space before it
        for number, words in enumerate(texts):
            ids, owners = list[int](), list[int]()
            for place, word in enumerate(words):
                own = min(lead, len(tokens[word]) - 1)
                owners += [place if i == own else IGNORE_INDEX for i in range(len(tokens[word]))]
                ids += tokens[word]
            done = 0
            while done < len(ids):
                start = max(0, min(done - margin, len(ids) - size))
                stop = len(ids) if start + size >= len(ids) else start + size - margin
                whole, first, _ = tokenizer.add_special_tokens(ids[start : start + size])
                read = np.full(len(whole), IGNORE_INDEX)
                read[first + done - start : first + stop - start] = owners[done:stop]
                yield Window(number, whole, read)
                done = stop


def _choices(
    engine: Engine, windows: list[Window], indices: list[int], batch: list[Any]
) -> list[list[tuple[int, int, float]]]:
    """For each window of a batch: each word that is read there, its likeliest label, and how likely."""
    words = np.concatenate([windows[i].words for i in indices])
    is_read = words != IGNORE_INDEX
    log_probs = log_probabilities(engine.logits(batch, is_read))
    best, probabilities = log_probs.argmax(1), np.exp(log_probs.max(1))
    found = zip(words[is_read].tolist(), best.tolist(), probabilities.tolist(), strict=True)
    starts = np.cumsum([0, *map(len, batch[:-1])])
    counts = np.add.reduceat(is_read, starts, dtype=np.int64)
    return [list(islice(found, count)) for count in counts.tolist()]


def _bio_tags(labels: Sequence[str]) -> list[str]:
    """The labels as BIO. Neighbours with one plain label are one entity, unless there is no O."""
    scheme = Scheme.of(labels)
    prefix = "I" if scheme.has_outside else "B"
    known = (as_bio(label) if scheme.is_bio or label.upper() == OUTSIDE else None for label in labels)
    return [tag or f"{prefix}-{label}" for tag, label in zip(known, labels, strict=True)]


def _word_rule(job: Job, sentences: Iterable[Sentence]) -> dict[str, Any]:
    """A run that resumes, or that corrects a tagger, cuts words as before."""
    if job.resumed:
        return dict(job.resumed.word_rule)
    if job.base and isinstance(job.base.task, Tag) and not job.loader.holds_out:
        return job.base.task.word_rule
    spans = ((text, [span[:2] for span in entity_spans(marks)]) for text, marks in sentences)
    return learn_word_rule(spans)._asdict()


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    if role not in arrays:
        return NO_EXAMPLES
    inputs = cache.sequences(arrays, role)
    targets = Packed(arrays[f"{role} tags"], inputs.ends)
    return Examples(inputs, targets, arrays[f"{role} counts"], inputs.lengths())


def _spaced(words: Iterable[str], rule: WordRule, markers: Sequence[str] = ()) -> list[str]:
    unspaced, whole = re.compile(f"[{rule.unspaced}]").match, set(markers)
    return [word if unspaced(word) or word in whole else f" {word}" for word in words]


def _tagged_words(sentence: Sentence, pattern: str) -> tuple[list[str], list[str]]:
    """The words that `predict` would see in the text, each with the tag of the mark that it starts in."""
    text, marks = sentence
    blanks = [(start, end) for start, end, _ in marks if text[start:end].isspace()]
    words, tags, ends, latest = [], [], [end for _, end, _ in marks], -1
    for start, end in sorted(word_spans(text, pattern) + blanks):
        at = bisect_right(ends, start)
        is_marked = at < len(marks) and marks[at][0] < end
        tag = marks[at][2] if is_marked else OUTSIDE
        words.append(text[start:end])
        tags.append(f"I{tag[1:]}" if at == latest and tag != OUTSIDE else tag)
        latest = at if is_marked else -1
    return words, tags


def _respelled(sentences: Iterable[Sentence], tags: Sequence[str], role: str) -> Iterator[Sentence]:
    """The same sentences, with each type spelled as the model's `tags` spell it."""
    known, spelled, unseen = Labels(kinds_of(tags)), {OUTSIDE: OUTSIDE}, set()
    for text, marks in sentences:
        for tag in {tag for _, _, tag in marks}.difference(spelled):
            if (index := known.index(tag[2:])) is None:
                unseen.add(tag[2:])
            spelled[tag] = tag if index is None else tag[:2] + known.names[index]
        yield text, [(start, end, spelled[tag]) for start, end, tag in marks]
    if unseen:
        log.warning(
            f"The {role} data has the type(s) {', '.join(sorted(unseen)):.200}, which the model cannot find."
        )
