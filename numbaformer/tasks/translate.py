"""Translation: a `Seq2Seq` over one vocabulary for both languages, scored by BLEU and chrF."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.batching import batch_by_length
from numbaformer.data.inputs import SOURCES
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Schema
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool
from numbaformer.errors import InputError
from numbaformer.files import write_json
from numbaformer.inference import search
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.guide import GuidedDetokenizer
from numbaformer.inference.request import Request
from numbaformer.inference.search import Generation, complete, generate
from numbaformer.inference.structured import GRAMMAR_OPTIONS
from numbaformer.inference.truncation import most_characters, unknown_text
from numbaformer.models import Model, Seq2Seq
from numbaformer.notices import list_lines, warn_of, with_notices
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.generation import generation_config
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.sentencepiece import write_models
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.imitation import Imitation, WrittenAnswers
from numbaformer.tasks.base import (
    Corpus,
    Dataset,
    Encoded,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    Text,
    View,
    WebTask,
    quoted,
)
from numbaformer.tasks.common.spelling import check_spelling, grow_vocabulary
from numbaformer.tasks.common.web import web_rules
from numbaformer.tasks.common.writing import (
    SEARCH_OPTIONS,
    confidence,
    rules_of,
    searching,
    was_cut,
    with_defaults,
    without_sampling,
)
from numbaformer.tasks.schemas.pairs import stream_pairs
from numbaformer.tasks.views import Pass
from numbaformer.text.documents import rewrite_prose
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.places import Placed, offsets_in, places_of
from numbaformer.text.sentences import UNSPACED, join_sentences, sentence_language, split_sentences
from numbaformer.text.tokenizer import Tokenizer, encoded_scores
from numbaformer.training.examples import Examples
from numbaformer.training.hyperparameters import Preset
from numbaformer.training.paired import BY_ROW, ByRow

log = logging.getLogger(__name__)

_SPARE_TOKENS = 10  # a translation may always be this much longer than `length_ratio` allows
_UNTUNED_RATIO, _UNTUNED_SPARE = 3, 200  # for a checkpoint, which may answer a short prompt at length
_SPACED = re.compile(r" ([.?!,]|n't|'m|'s|'ve|'re)| (') ")
_MEANT = 0.05  # of the targets: if more have such a space before punctuation, it is no slip
_SAMPLED_SOURCES = 500  # which show whether the training pairs are single sentences
_SHORT = 32  # tokens. Of longer sources fewer are translated together, which bounds the KV cache
_PROGRAM = """\
def translate(source):
    ids = run(encode({prefixed}source.strip())).tolist()
    text = tokenizer.decode([token for token in ids{hidden}])
    return {tidied}


"""
_WHOLE = "predict = translate\n"
_BY_SENTENCE = """\
def predict(text):  # the model has learned single sentences
    found = ""
    for sentence in filter(str.strip, sentencex.segment({language}, text)):
        needs_space = found and not re.search({unspaced}, found[-2:])
        found += " " * bool(needs_space) + translate(sentence)
    return found
"""
# Pre-norm learns faster in a run of a few thousand steps. `base` stays as the paper has it.
_TINY = Preset(128, 4, 256, 4, 1024, 10_000, 1024, 3e-3, 400, "pre", "relu", "sinusoidal")
_PRESETS = {
    # A shallow decoder and a sampled softmax halve a step's arithmetic, and lose little of what it learns.
    "tiny": _TINY._replace(
        decoder_layers=2, sampled_softmax=1024, lr=4e-3, warmup=300, hold=0.33, weight_decay=0.2
    ),
    "small": Preset(256, 4, 1024, 4, 1024, 16_000, 2048, 1e-3, 800, "pre", "relu", "sinusoidal"),
    "base": Preset(512, 8, 2048, 6, 1024, 32_000, 4096, 5e-4, 4000, "post", "relu", "sinusoidal"),
}


class Translation(NamedTuple):
    """Of one sentence."""

    source: Sequence[int] = ()
    text: str = ""
    log_prob: float = 0.0
    tokens: Sequence[int] = ()  # those that were written, with any end token
    is_cut: bool = False


@dataclass(frozen=True)
class Translate(Task):
    name, model_class, needs, template = "translate", Seq2Seq, "a translator, such as T5", "sentences"
    presets = _PRESETS | _TINY.recurrent(4, lstm=(224, 6e-3), rnn=(448, 3e-3))
    config, defaults = {}, {"label_smoothing": 0.1}
    tuning_lr, own_options, answers = 1e-4, ("prefix",), True
    hub_head = HubHead("translate", "SEQ_2_SEQ_LM")
    takes_documents = True

    length_ratio: int | None = None  # the most tokens that a translation gets for each token of its source
    sentence_language: str | None = None  # whose rules cut a line into sentences, if it learned single ones
    prefix: str = ""  # before each source
    # A checkpoint's own:
    start_id: int | None = None
    end_id: int | None = None
    search: dict[str, Any] = field(default_factory=dict)  # defaults for the options
    constraints: dict[str, Any] = field(default_factory=dict)
    hidden_ids: Sequence[int] = ()  # tokens that have no text in a translation
    cleans_spaces: bool = False  # whether it removes those before punctuation
    target_scores: str | None = None  # with which its vocabulary cuts the target language

    @classmethod
    def read(cls, job: Job) -> Corpus:
        parts = job.loader.split(
            lambda data, report: _complete(stream_pairs(data, job.loader.reading, report), report), "pairs"
        )
        pairs, every = parts["training"], max(1, len(parts["training"]) // _SAMPLED_SOURCES)
        language = sentence_language([source[:2000] for source, _, _ in islice(pairs, 0, None, every)])
        found = {"sentence_language": language}
        return Corpus(parts, lambda: (text for pair in pairs for text in pair[:2]), found, "pairs")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        earlier: Any = job.earlier
        kept = {**(earlier.describe()["task_config"] if earlier else {}), "max_length": job.max_length}
        if kept.get("start_id") is None:
            tokenizer = tokenizer.with_tokens("start", "end")
        task = cls(tokenizer, **kept | corpus.fields)
        # The data now says how long a target is.
        search = {name: value for name, value in task.search.items() if not name.endswith("_new_tokens")}
        task = replace(task, prefix=job.settings.prefix or task.prefix, search=search)
        if not job.resumed:
            task = task._able_to_spell(job, corpus.parts["training"])
        for role, pairs in corpus.parts.items():
            _write(pairs, task, job.loader.reports[role], writer)
        ratio = np.quantile(writer.arrays()["training ratios"], 0.999)
        return replace(task, length_ratio=max(2, math.ceil(ratio)))

    def _able_to_spell(self, job: Job, pairs: Spool[tuple[str, str, int]]) -> Self:
        """The task with a vocabulary that can write these targets. Failing that, the run is refused."""

        def sources() -> Iterator[str]:
            return (source for source, _, _ in pairs)

        def targets() -> Iterator[str]:
            return (target for _, target, _ in pairs)

        tokenizer = grow_vocabulary(job, self.tokenizer, sources, targets)
        check_spelling(type(self), job, tokenizer, "sources", sources)
        check_spelling(type(self), job, tokenizer, "targets", targets)
        task = replace(self, tokenizer=tokenizer)
        if self.target_scores:
            known = self.target_tokenizer.scores
            task = replace(task, target_scores=encoded_scores(known + tokenizer.scores[len(known) :]))
        if self.cleans_spaces and sum(bool(_SPACED.search(text)) for text in targets()) > _MEANT * len(pairs):
            task = replace(task, cleans_spaces=False)
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train = _examples(arrays, "training")
        example = " → ".join(shown(self.tokenizer, side[0]) for side in (train.inputs, train.targets or ()))
        return Dataset(train, _examples(arrays, "validation"), f"{len(train):,} pairs", example)

    def imitation(self) -> Imitation:
        return WrittenAnswers(lambda texts, references: score(texts, references)["chrf"], self._ids_in)

    def _ids_in(self, targets: Sequence[str]) -> set[int]:
        """Every token that it needs to write these."""
        rules = self.generation
        forced = rules.constraints.forced_first, rules.constraints.forced_last
        written = self.target_tokenizer.encode_batch(targets, special_tokens=False)
        return {*self.opening, *rules.ends, *(each for each in forced if each is not None)}.union(*written)

    def for_student(self, tokenizer: Tokenizer, kept: Sequence[int]) -> Self:
        places: dict[Any, int] = {index: place for place, index in enumerate(kept)}

        def renumbered(ids: Sequence[int]) -> list[int]:
            return [places[index] for index in ids if index in places]

        rules = Constraints(**self.constraints)
        rules = rules._replace(
            banned=[renumbered(ids) for ids in rules.banned if places.keys() >= set(ids)],
            banned_first=renumbered(rules.banned_first),
            forced_first=places.get(rules.forced_first),
            forced_last=places.get(rules.forced_last),
        )
        scores = self.target_scores and encoded_scores(np.take(self.target_tokenizer.scores, kept).tolist())
        return replace(
            self,
            tokenizer=tokenizer,
            start_id=places.get(self.start_id),
            end_id=places.get(self.end_id),
            constraints={name: getattr(rules, name) for name in self.constraints},
            hidden_ids=renumbered(self.hidden_ids),
            target_scores=scores,
        )

    @property
    def inputs(self) -> Schema:
        return SOURCES

    @property
    def prefixes(self) -> list[str]:
        return [self.prefix]

    @property
    def generation(self) -> Generation:
        own = self.start_id is None or self.end_id is None
        start, end = (self.tokenizer.start_id, self.tokenizer.end_id) if own else (self.start_id, self.end_id)
        limit = (self.length_ratio, _SPARE_TOKENS) if self.length_ratio else (_UNTUNED_RATIO, _UNTUNED_SPARE)
        limit = (0, self.search["max_new_tokens"]) if "max_new_tokens" in self.search else limit
        rules = Constraints(**self.constraints), without_sampling(self.search)
        return Generation(start, (end or 0,), *limit, self.max_length, *rules)

    def with_beams(self, beams: int) -> Self:
        return replace(self, search=searching(self.search, beams))

    @property
    def opening(self) -> list[int]:
        """What a target begins with: the start token, and in BART the one that begins every text too."""
        special, first, _ = self.tokenizer.add_special_tokens([])
        return [self.generation.start or 0, *(special[:first] if self.start_id is not None else ())]

    @cached_property
    def target_tokenizer(self) -> Tokenizer:
        return self.tokenizer.with_scores(self.target_scores) if self.target_scores else self.tokenizer

    def decode(self, tokens: Sequence[int]) -> str:
        text = self.tokenizer.decode(token for token in tokens if token not in self.hidden_ids)
        text = text.strip() if self.target_scores else text
        return _SPACED.sub(r"\1\2", text) if self.cleans_spaces else text

    def _text_of(self, request: Request) -> str:
        if grammar := request.rules.grammar:
            return "".join(GuidedDetokenizer(grammar).spell(request.answer))
        return self.decode(request.answer)

    def encode(self, example: Text) -> Encoded:
        return self.encode_texts([example] if isinstance(example, str) else example, self.prefix)

    def target_ids(self, engine: Engine, source: list[int], target: str | None) -> list[int]:
        """The target between its start and end tokens. By default it is the greedy translation."""
        rule, opening = self.generation, self.opening
        if target is None:
            limit = min(self.max_length, rule.length_ratio * len(source) + rule.spare_tokens)
            [found] = generate(
                engine, [opening[:1]], [source], limits=limit, end=rule.ends, constraints=rule.constraints
            )
            return [opening[0], *found.tokens, *(rule.ends if found.ended else ())]
        ids = self.target_tokenizer.encode(target.strip(), special_tokens=False)
        if not ids:
            raise InputError("the target is empty")
        if (count := len(opening) + len(ids)) > self.max_length:
            raise InputError(
                f"the target has {count:,} tokens, but the model reads at most {self.max_length:,}"
            )
        return [*opening, *ids, *rule.ends]

    @property
    def view(self) -> View:
        """T5, which its sentinel tokens give away, must be told what to do until it is tuned."""
        if "<extra_id_0>" in self.tokenizer.added_tokens and not (self.prefix or self.length_ratio):
            return View("target", "An instruction and a text, such as “translate English to German: Hello”")
        return View("target")

    def passes(self, engine: Engine, texts: Sequence[str], answer: str | None) -> list[Pass]:
        """Each sentence's own, with the very tokens that `predict` writes. Another answer gets one pass."""
        if len(texts) == 2:
            raise InputError("a translator takes one text, and its translation as the answer")
        [text], language = texts, self.sentence_language
        sentences = split_sentences(text.strip(), language) if language else [text.strip()]
        places = [(1, number) for number in range(len(sentences))]
        found = self._translate(engine, [self.prefix + each for each in sentences], places)
        whole = join_sentences([each.text for each in found])
        if answer not in (None, whole):
            source = self.encode(text).placed()
            return [Pass(source, self._placed(self.target_ids(engine, source.ids, answer), answer or "", 0))]

        passes, read, written = [], 0, 0
        for sentence, translation in zip(sentences, found, strict=True):
            read, written = text.index(sentence, read), whole.index(translation.text, written)
            encoded = self.encode(sentence)
            source = Placed(encoded.inputs, places_of(encoded.offsets or [], 0, read))
            target = self._placed([self.opening[0], *translation.tokens], translation.text, written)
            passes.append(Pass(source, target))
            read, written = read + len(sentence), written + len(translation.text)
        return passes

    def _placed(self, target: list[int], text: str, start: int) -> Placed:
        """The ids spell this text, which begins at `start` in the whole translation."""
        return Placed(target, [None, *places_of(offsets_in(text, target[1:], self.tokenizer), 1, start)])

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        """With what one of ours learned from its data, which `--format transformers` keeps."""
        found = {"max_length": files.max_length, **files.generation(translates=True)}
        prefix = files.settings.get("prefix", "")
        if prefix.strip():  # BART's summarisers have a space there, which transformers does not add
            found["prefix"] = prefix
        learned = files.settings.within("_translation")
        if learned.get("length_ratio", None):
            found["length_ratio"] = learned.whole("length_ratio", 2, 1, 1 << 20)
            found["sentence_language"] = learned.get("sentence_language", None)
            found["search"].pop("max_new_tokens", None)
        return found | files.vocabulary.of_a_translator(files.tokenizer(found["end_id"]))

    def hub_settings(self) -> HubSettings:
        settings = HubSettings(tokenizer={"clean_up_tokenization_spaces": self.cleans_spaces})
        if self.start_id is not None:  # it stems from a checkpoint
            settings = settings._replace(generation=generation_config(self))
        if not self.length_ratio:
            return settings
        learned = {
            "_translation": {"length_ratio": self.length_ratio, "sentence_language": self.sentence_language},
            "prefix": self.prefix or None,
            "task_specific_params": None,  # the base model's own prefixes and lengths would replace these
        }
        note = f"transformers does not add a prefix by itself: put {self.prefix!r} before each source."
        return settings._replace(learned=learned, notes=[note] if self.prefix else [])

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        if self.target_scores:  # Marian's tokenizer is two SentencePiece models
            (folder / "tokenizer.json").unlink()
            write_models(folder, self.tokenizer, self.target_tokenizer)
            own = {"tokenizer_class": "MarianTokenizer", "clean_up_tokenization_spaces": self.cleans_spaces}
            write_json(folder / "tokenizer_config.json", origin["tokenizer_config.json"] | own)
            return
        specification = self.tokenizer.specification
        added = [
            {**token, "special": token["special"] or token["id"] in self.hidden_ids}
            for token in specification.get("added_tokens", [])
        ]
        write_json(folder / "tokenizer.json", specification | {"added_tokens": added})

    def client_program(self) -> Program:
        prefixed = f"{quoted(self.prefix)} + " if self.prefix else ""
        hidden = ' if token not in config["task_config"]["hidden_ids"]' if self.hidden_ids else ""
        tidied = f're.sub(r"{_SPACED.pattern}", r"\\1\\2", text)' if self.cleans_spaces else "text"
        source = _PROGRAM.format(prefixed=prefixed, hidden=hidden, tidied=tidied)
        if self.sentence_language is None:
            return Program(source + _WHOLE, ("re",) * self.cleans_spaces, "sequences")
        source += _BY_SENTENCE.format(
            language=quoted(self.sentence_language), unspaced=ascii(UNSPACED.pattern)
        )
        return Program(source, ("re", "sentencex"), "sequences", packages=("sentencex",))

    def web_task(self) -> WebTask:
        rules = self.generation
        settings = {
            "rules": web_rules(self.search, rules),
            "start_id": rules.start,
            "length_ratio": rules.length_ratio,
            "spare_tokens": rules.spare_tokens,
            "prefix": self.prefix,
            "hidden_ids": list(self.hidden_ids),
            "strips": bool(self.target_scores),
            "spaced_pattern": _SPACED.pattern if self.cleans_spaces else None,
            "unspaced_pattern": UNSPACED.pattern,
            "sentence_language": self.sentence_language,
        }
        return WebTask("translate", settings, ["sentencex-wasm"] if self.sentence_language else [])

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        """The translation, as `generate.onnx` writes it. A checkpoint's could be long."""
        limit: dict[str, Any] = {} if self.start_id is None else {"max_new_tokens": 8}
        search: dict[str, Any] = {"temperature": 0, "beams": self.generation.sampling.beams}
        [found] = self.predict(engine, [text], [1], split=False, prefix="", **search, **limit)
        return {**limit, "prediction": found["prediction"]}

    def describe(self) -> dict[str, Any]:
        start, (end,), *_ = self.generation
        return {**super().describe(), "decoder_start_token_id": start, "eos_token_id": end}

    def predict(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        /,
        split: bool | None = None,
        prefix: str | None = None,
        document: bool | None = None,
        **options: Any,
    ) -> list[Prediction]:
        """A line's sentences are translated one by one, unless the model learned longer texts."""
        if document not in (None, True, False):
            raise InputError(f"document must be true or false, not {document!r:.40}")
        if held := [name for name in GRAMMAR_OPTIONS if name in options]:
            if document or split:
                raise InputError(
                    f"{held[0]} is for a whole answer, so it goes with neither split nor document"
                )
            split = False
        if document:
            options |= {"split": split is not False, "prefix": prefix}
            return [self._translate_document(engine, text, options) for text in texts]
        language = self.sentence_language or "en"
        splits = self.sentence_language is not None if split is None else split
        parts = [split_sentences(text.strip(), language) if splits else [text.strip()] for text in texts]
        places = [(line, i) for line, own in zip(lines, parts, strict=True) for i in range(len(own))]
        if not isinstance(prefix := self.prefix if prefix is None else prefix, str):
            raise InputError(f"prefix must be text, not {prefix!r:.40}")
        sources = [text and prefix + text for own in parts for text in own]
        found = iter(self._translate(engine, sources, places, **options))
        return [
            self._joined(text, list(islice(found, len(own))), options)
            for text, own in zip(texts, parts, strict=True)
        ]

    def _translate_document(self, engine: Engine, document: str, options: dict[str, Any]) -> Prediction:
        """Only its prose changes. The confidence is that of its least sure block."""
        results: list[Prediction] = []

        def translate(texts: list[str], lines: list[int]) -> list[str]:
            found = self.predict(engine, texts, lines, **options)
            results.extend(found)
            return [each["prediction"] for each in found]

        text = rewrite_prose(document, translate)
        result = {
            "prediction": text,
            "confidence": min((each["confidence"] for each in results), default=1.0),
        }
        return with_notices(result, (notice for each in results for notice in each.get("notices", ())))

    def _joined(self, text: str, sentences: list[Translation], options: dict[str, Any]) -> Prediction:
        log_prob = sum(each.log_prob for each in sentences)
        count = sum(len(each.tokens) for each in sentences)
        result = {
            "prediction": join_sentences([each.text for each in sentences]),
            "confidence": confidence(log_prob, count, options),
        }
        [notices] = unknown_text(self, [text], [[token for each in sentences for token in each.source]])
        if any(each.is_cut for each in sentences):
            message = "The translation is unfinished: it stopped at the limit on new tokens."
            notices.append({"code": "length", "message": message})
        return with_notices(result, notices)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        report = LoadReport(data, "evaluation")
        sources, references, lines = zip(*stream_pairs(data, reading, report), strict=True)
        report.warn()
        if missing := [line for line, reference in zip(lines, references, strict=True) if not reference]:
            log.warning(f"There is no reference for {list_lines(missing)}, which lowers the scores.")
        found = self.predict(engine, sources, lines, **options)
        warn_of(found, lines, "the evaluation data")
        return score([each["prediction"] for each in found], references)

    def _translate(
        self,
        engine: Engine,
        texts: Sequence[str],
        places: Sequence[tuple[int, int]],
        /,
        **options: Any,
    ) -> list[Translation]:
        """A sentence's place is its line, and its number in that line."""
        self.check_options(options, "split", "prefix", "document", *SEARCH_OPTIONS)
        rules = self.generation
        options = with_defaults(self.search, options, rules.constraints)
        shared = rules_of(options, self.target_tokenizer, rules.ends, rules.constraints)
        # A grammar would not let BART begin with the special token that it always writes first.
        if shared.grammar and self.opening[1:] and rules.constraints.forced_first is None:
            shared = replace(shared, constraints=rules.constraints._replace(forced_first=self.opening[1]))
        sampling, tokenizer, lines = shared.sampling, self.tokenizer, [line for line, _ in places]
        max_new_tokens, most = sampling.checked_limit(options.get("max_new_tokens")), most_characters(self)
        sources = tokenizer.encode_batch([text[:most] for text in texts])
        if long := [i for i, ids in enumerate(sources) if len(ids) > self.max_length or len(texts[i]) > most]:
            count = len(sources[long[0]])
            length = f"{count} or more" if len(texts[long[0]]) > most else count
            raise InputError(
                f"too long to translate: {list_lines(sorted({lines[i] for i in long}))}. The model reads at "
                f"most {self.max_length} tokens, not {length}; split long lines into sentences"
            )
        filled = np.flatnonzero([bool(text) for text in texts])
        translations = [Translation()] * len(texts)
        start: Any = rules.start

        def translate(engine: search.Engine, batch: NDArray[np.int64]) -> None:
            rows = filled[batch].tolist()
            requests = []
            for i in rows:
                usual = max(
                    rules.length_ratio * len(sources[i]) + rules.spare_tokens, sampling.min_new_tokens
                )
                limit = min(max_new_tokens or usual, self.max_length)
                line, number = places[i]
                requests.append(Request([start], limit, shared, sources[i], key=line - 1 + (number << 32)))
            complete(engine, requests)
            for i, request in zip(rows, requests, strict=True):
                text, tokens = self._text_of(request), request.tokens
                translations[i] = Translation(sources[i], text, request.log_prob, tokens, was_cut(request))

        row_tokens = _SHORT + (max_new_tokens or rules.length_ratio * _SHORT + rules.spare_tokens)
        most_rows = engine.rows_at_once * engine.batch_scale(row_tokens * engine.rows_at_once)
        lengths, at_once = [len(sources[i]) for i in filled], most_rows // sampling.beams
        batches = batch_by_length(lengths, tokens=_SHORT * at_once, rows=at_once)
        engine.for_each_batch(translate, batches[::-1])  # the slowest first
        return translations


def score(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Cased corpus BLEU and chrF. The references' script decides how BLEU finds its words."""
    from sacrebleu.metrics import BLEU, CHRF

    text = "".join(references)

    def share(characters: str) -> float:
        return len(re.findall(f"[{characters}]", text)) / max(1, len(re.findall(r"\w", text)))

    unspaced = share("\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff")  # Thai to Burmese, Khmer, Japanese kana
    words = "zh" if share("\u3400-\u9fff") > 0.1 else "13a"
    bleu = BLEU(tokenize="char" if unspaced > 0.1 else words, force=True)
    return {
        "bleu": min(100.0, bleu.corpus_score(list(translations), [list(references)]).score),
        "chrf": CHRF().corpus_score(list(translations), [list(references)]).score,
        "signature": str(bleu.get_signature()),
        BY_ROW: _bleu_by_row(bleu, translations, references),
    }


def _bleu_by_row(bleu: Any, translations: Sequence[str], references: Sequence[str]) -> ByRow:
    """A corpus's BLEU is a function of the sums of its sentences' counts."""

    @lru_cache
    def counts() -> NDArray[np.int64]:
        pairs = zip(translations, references, strict=True)
        found = (bleu.corpus_score([text], [[reference]]) for text, reference in pairs)
        return np.array([[each.sys_len, each.ref_len, *each.counts, *each.totals] for each in found])

    def of_rows(rows: NDArray[np.int64]) -> float:
        length, reference_length, *ngrams = counts()[rows].sum(0).tolist()
        matched, written = ngrams[: bleu.max_ngram_order], ngrams[bleu.max_ngram_order :]
        return float(bleu.compute_bleu(matched, written, length, reference_length, bleu.smooth_method).score)

    return ByRow("bleu", len(references), of_rows)


def _complete(pairs: Iterable[tuple[str, str, int]], report: LoadReport) -> Iterator[tuple[str, str, int]]:
    reason = "one side is empty"
    for pair in pairs:
        if pair[0] and pair[1]:
            yield pair
        else:
            report.left_out[reason].append(pair[2])
    if len(report.left_out.get(reason, ())) == report.rows:
        raise InputError(f"every {report.role} pair has an empty side")


def _write(
    pairs: Spool[tuple[str, str, int]],
    task: Translate,
    report: LoadReport,
    writer: cache.Writer,
) -> None:
    tokenizer, max_length, role, opening = task.tokenizer, task.max_length, report.role, task.opening
    packer, ends = Packer(tokenizer), [*opening, *task.generation.ends]
    target_packer = Packer(task.target_tokenizer) if task.target_scores else packer
    for block in pairs.blocks():
        source_texts, target_texts, lines = zip(*block, strict=True)
        sources, read = packer.pack([task.prefix + text for text in source_texts], special_tokens=True)
        targets, written = target_packer.pack(target_texts)
        fits = np.maximum(read, written + len(opening)) <= max_length
        if not fits.all():
            report.left_out[f"longer than --max-length {max_length}"].extend(np.array(lines)[~fits].tolist())
            sources, targets = sources[fits.repeat(read)], targets[fits.repeat(written)]
            read, written = read[fits], written[fits]
        edges = np.stack([*[written.cumsum() - written] * len(opening), written.cumsum()], 1).ravel()
        targets = np.insert(targets, edges, np.tile(ends, len(written)))
        writer.append_sequences(f"{role} sources", sources, read, tokenizer.vocab_size)
        writer.append_sequences(f"{role} targets", targets, written + len(ends), tokenizer.vocab_size)
        writer.append(f"{role} counts", written + len(opening))
        writer.append(f"{role} ratios", (written + 1 - _SPARE_TOKENS) / np.maximum(1, read))
    if not writer.count(f"{role} counts"):
        raise InputError(f"every {role} pair is longer than {max_length} tokens: raise --max-length")


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    sources, targets = (cache.sequences(arrays, f"{role} {side}") for side in ("sources", "targets"))
    return Examples(sources, targets, arrays[f"{role} counts"], arrays[f"{role} counts"])
