"""Sentence embeddings from any encoder, and training one to put texts that belong together close."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer import losses
from numbaformer.core.layout import pack
from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.passes import by_sequence, encoder_pass, finite
from numbaformer.inference.truncation import (
    Encode,
    cut_to_fit,
    kept,
    most_characters,
    room,
    truncated,
    truncation,
    unknown_text,
)
from numbaformer.models import Encoder, Model
from numbaformer.notices import Notice, warn_of, with_notices
from numbaformer.ops.pool import Pooling
from numbaformer.pretrained.embedders import write_embedder
from numbaformer.pretrained.family import BARE, DecoderFamily, HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.imitation import Imitation, Vectors
from numbaformer.tasks.base import (
    Corpus,
    Dataset,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    View,
    WebTask,
    quoted,
)
from numbaformer.tasks.schemas.matched import Matched, read_matched
from numbaformer.tasks.views import Pass
from numbaformer.text.packing import Packer
from numbaformer.text.passages import cut_into_passages
from numbaformer.text.tokenizer import Tokenizer, normalizers
from numbaformer.text.words import without_word_cuts
from numbaformer.training import hyperparameters
from numbaformer.training.matches import Matches
from numbaformer.training.retrieval import score_embedder, similarities
from numbaformer.training.statistics import correlation_error, standard_error
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

_SEAM = 4  # spare tokens, since after a prefix a text's first word may be cut into others
_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")  # the usual names of their prompts

# The program in an export's README. The graph pools all the tokens, so it cannot leave out a prefix's.
_POOLED_BY_GRAPH = """\
def predict(text):
    return run(encode({prompted}.strip()){kept})
"""
_POOLED_BY_CLIENT = """\
def predict(text):
    prefix = {prefix}  # whose tokens are not pooled
    tokens = run(encode((prefix + text).strip()){kept})[{unpooled}:]
    vector = {pooled}
    return {normalised}[:{features}]
"""
_POOLED = {"mean": "tokens.mean(0)", "first": "tokens[0]", "last": "tokens[-1]"}


@dataclass(frozen=True)
class Embed(Task):
    """The task of an encoder with no head. Other tasks' models embed with its defaults."""

    name, model_class = "embed", Encoder
    own_options = "keep_start", "prefix"
    tuning_lr = 5e-5
    has_in_batch_negatives = True
    hub_head = HubHead("embed", "FEATURE_EXTRACTION", BARE)
    view = View("similarity")
    read_rows = staticmethod(read_matched)

    pooling: str = "mean"
    normalise: bool = False
    lower_case: bool = False
    features: int | None = None  # how many of a vector's first features are kept, if not all
    prompts: dict[str, str] = field(default_factory=dict)  # by name, what may be put before a text
    default_prompt: str | None = None
    similarity: str = "cosine"
    include_prompt: bool = True  # whether a prefix's tokens are pooled with the text's
    truncation_side: str = "right"  # the end that a cut text loses, or "left"
    default_fills_in: bool = False  # whether the default prompt stands in for a query's or a document's

    def __post_init__(self) -> None:
        specification = self.tokenizer.specification
        if self.lower_case and {"type": "Lowercase"} not in (steps := normalizers(specification)):
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
            object.__setattr__(self, "tokenizer", Tokenizer({**specification, "normalizer": normalizer}))

    @classmethod
    def of(cls, task: Task) -> "Embed":
        if isinstance(task, Embed):
            return task
        side = getattr(task, "truncation_side", "right")
        return cls(
            without_word_cuts(task.tokenizer), task.max_length, truncation_side=side, columns=task.columns
        )

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return max(1, hyperparameters.tuning_epochs(rows) - 1)

    @classmethod
    def read(cls, job: Job) -> Corpus:
        def rows_of(data: Data, report: LoadReport) -> Iterator[list[Matched]]:
            """A row's examples stay together, so that no query is both learned and held out."""
            examples = cls.read_rows(data, job.loader.reading, report)
            return (list(own) for _, own in groupby(examples, itemgetter(2)))

        split = job.loader.split(rows_of, "rows", content=lambda own: repr([each[:-1] for each in own]))
        parts = {role: job.loader.spool(chain.from_iterable(rows)) for role, rows in split.items()}
        if isinstance(job.earlier, Embed):
            fields = job.earlier.describe()["task_config"]
        else:
            fields = {"normalise": True, "truncation_side": getattr(job.earlier, "truncation_side", "right")}
        fields["max_length"] = job.max_length
        if prefix := job.settings.prefix:
            fields |= {"prompts": dict.fromkeys(("query", "document"), prefix), "default_prompt": "query"}
        return Corpus(parts, lambda: (text for row in parts["training"] for text in row[0]), fields, "rows")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task, labels = cls(tokenizer, **corpus.fields), dict[str, int]()
        for role, rows in corpus.parts.items():
            job.loader.warnings += task._write(rows.blocks(), role, labels, writer)
        return task

    def _write(
        self, blocks: Iterator[list[Matched]], role: str, labels: dict[str, int], writer: cache.Writer
    ) -> list[str]:
        """Returns the warnings. The texts of a pair that matches are a query and a document."""
        packer, cut_lines = Packer(self.tokenizer), set[int]()
        noticed: dict[int, Prediction] = {}
        for block in blocks:
            texts, values, lines = zip(*block, strict=True)
            for number, column in enumerate(zip(*texts, strict=True)):
                prefix = self._prefixes(are_matches=values[0] is None)[min(number, 1)]
                sequences, cut = self._cut(column, prefix, packer.encode)
                writer.append_sequences(f"{role} {number}", *pack(sequences), self.tokenizer.vocab_size)
                cut_lines.update(lines[i] for i in cut)
                if role == "evaluation":  # training has checked the vocabulary against its texts
                    for line, notices in zip(lines, self._unknown_text(column, sequences), strict=True):
                        if notices:
                            noticed[line] = with_notices({}, notices)
            self.write_values(writer, role, values, labels)
        warn_of([noticed[line] for line in sorted(noticed)], sorted(noticed), f"the {role} data")
        return [truncation(self, sorted(cut_lines), role)] if cut_lines else []

    def write_values(
        self, writer: cache.Writer, role: str, values: Sequence[Any], labels: dict[str, int]
    ) -> None:
        """The rows' labels or scores, if they have any. A new label gets the next number in `labels`."""
        if isinstance(values[0], str):
            indices = [labels.setdefault(label, len(labels)) for label in values]
            writer.append(f"{role} labels", np.array(indices, np.int32))
        elif values[0] is not None:
            writer.append(f"{role} scores", np.array(values, np.float64))

    def stored_column(self, arrays: cache.Arrays, name: str) -> Packed:
        return cache.sequences(arrays, name)

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train, valid = self.matches(arrays, "training"), self.matches(arrays, "validation")
        for name, values in (("label", train.labels), ("score", train.cosines)):
            if values is not None and not np.ptp(values):
                raise InputError(f"every training row has the same {name}, so there is nothing to learn")

        def selection_metric(engine: Engine) -> ValidationResult:
            # A few held-out texts seldom share a label, so they look for theirs among the training texts.
            scores = self._score(engine, valid, train)
            name, error = ("mrr", standard_error) if "mrr" in scores else ("spearman", correlation_error)
            score, is_held_out = scores[name], job.loader.valid is None
            return ValidationResult(name, score, error(score, len(valid)) if is_held_out else 0.0)

        kinds = "texts with labels", "pairs" if train.cosines is None else "pairs with scores", "triplets"
        return Dataset(
            train,
            valid,
            f"{len(train):,} {kinds[len(train.columns) - 1]}",
            " ↔ ".join(self.shown(column[0]) for column in train.columns),
            selection_metric,
            losses.contrastive(self._pooler_for(self._prefixes(_are_matches(train)))),
            has_in_batch_negatives=train.cosines is None,
        )

    def matches(self, arrays: cache.Arrays, role: str) -> Matches:
        """Scores become cosines from 0 to 1."""
        if f"{role} 0" not in arrays:
            raise InputError(f"no row of the {role} data has a label")
        columns = [self.stored_column(arrays, f"{role} {i}") for i in range(3) if f"{role} {i}" in arrays]
        if (scores := arrays.get(f"{role} scores")) is not None:
            scores = (scores - scores.min()) / (np.ptp(scores) or 1)
        return Matches.of(columns, arrays.get(f"{role} labels"), scores)

    def imitation(self) -> Imitation:
        prefixes = list(dict.fromkeys([self.prefix(), *self._prefixes(are_matches=True)]))
        return Vectors(self.pooling, prefixes=prefixes, truncation_side=self.truncation_side)

    def predict(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> NoReturn:
        raise InputError(
            "this encoder has no head: use embed for its vectors, give --labels, or train with --from"
        )

    def predict_as_json(
        self, engine: Engine, texts: Sequence[str], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options, "prompt", "prefix")
        found = self.details(engine, texts, lines, prefix=self.prefix(**options))
        return [{**each, "prediction": each["prediction"].tolist()} for each in found]

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report, writer = LoadReport(data, "evaluation"), cache.Writer(None)
        warnings = self._write(in_blocks(read_matched(data, reading, report), 2048), "evaluation", {}, writer)
        for warning in report.warnings() + warnings:
            log.warning(warning)
        return self._score(engine, self.matches(writer.arrays(), "evaluation"))

    def _score(self, engine: Engine, rows: Matches, known: Matches | None = None) -> dict[str, Any]:
        embed_queries, embed_documents = (
            partial(self.vectors, engine, prefix=prefix) for prefix in self._prefixes(_are_matches(rows))
        )
        return score_embedder(embed_queries, embed_documents, rows, self.similarity, known)

    def rank(self, engine: Engine, query: str, documents: Sequence[str], **options: Any) -> list[Prediction]:
        """What befell the query is a notice on every document's score."""
        asked, document_prefix = self._embed_query(engine, query, options), self.document_prefix
        offered = self._embed(engine, documents, options.get("document_prefix", document_prefix))
        vectors = np.stack([each["prediction"] for each in offered])
        [scores] = similarities(asked["prediction"][None], vectors, self.similarity).tolist()
        return [
            with_notices({**each, "prediction": score}, asked.get("notices", ()))
            for each, score in zip(offered, scores, strict=True)
        ]

    def relevance(self, score: float) -> float:
        if self.similarity != "cosine":
            return super().relevance(score)
        return min(max((1 + score) / 2, 0.0), 1.0)  # rounding may take a cosine past 1

    def ranking_passes(self, query: str, documents: Sequence[str]) -> list[Pass]:
        query_prefix, document_prefix = self._prefixes(are_matches=True)
        encoded = [self.encode_texts([query], query_prefix)]
        encoded += [self.encode_texts([text], document_prefix) for text in documents]
        return [Pass(each.placed(number)) for number, each in enumerate(encoded)]

    def rank_stored(self, engine: Engine, query: str, vectors: NDArray[Any], **options: Any) -> NDArray[Any]:
        """How well each of these embeddings answers the query."""
        asked = self._embed_query(engine, query, options)
        warn_of([asked], [1])
        if (width := len(asked["prediction"])) != vectors.shape[1]:
            raise InputError(
                f"the stored embeddings have {vectors.shape[1]} features, but this model's have {width}: "
                "another model must have made them"
            )
        return np.asarray(similarities(asked["prediction"][None], vectors, self.similarity)[0])

    def _embed_query(self, engine: Engine, query: str, options: dict[str, Any]) -> Prediction:
        self.check_options(options, "query_prefix", "document_prefix")
        for name, value in options.items():
            if not isinstance(value, str):
                raise InputError(f"{name} must be text, not {value!r:.40}")
        prefix = options.get("query_prefix", self._prefixes(are_matches=True)[0])
        return self._embed(engine, [query], prefix, noun="query")[0]

    @property
    def prefixes(self) -> list[str]:
        return [self.prefix(), self.document_prefix]

    @property
    def document_prefix(self) -> str:
        """What `rank` puts before each document."""
        return self._prefixes(are_matches=True)[1]

    def passages(self, text: str, prefixes: Sequence[str], most_tokens: int | None) -> list[tuple[int, int]]:
        """Each fits the model after any of the `prefixes`, and has at most `most_tokens` of its own."""
        lead = max(len(self.own_ids(prefix)) for prefix in prefixes)
        size = room(self) - (lead + _SEAM if lead else 0)
        if size < 1:
            raise InputError(
                f"the prefix leaves no room for a passage in the model's {self.max_length} tokens"
            )
        longest = most_characters(self) - max(map(len, prefixes))

        def count(texts: list[str]) -> list[int]:
            encoded = self.tokenizer.encode_batch([each[:longest] for each in texts], special_tokens=False)
            return [
                size + 1 if len(each) > longest else len(ids)
                for each, ids in zip(texts, encoded, strict=True)
            ]

        return cut_into_passages(text, count, min(size, most_tokens or size))

    def prefix(self, prompt: str | None = None, prefix: str | None = None) -> str:
        """What is put before each text: the text of a `prompt`, or a `prefix` itself, or else the default."""
        if prefix is not None:
            if prompt is not None or not isinstance(prefix, str):
                raise InputError("give either the name of a prompt, or a prefix as text")
            return prefix
        if (name := self.default_prompt if prompt is None else prompt) is None:
            return ""
        if name not in self.prompts:
            offered = ", ".join(self.prompts) or "none"
            raise InputError(f"the model has no prompt {name!r}; it has {offered}. A prefix gives any text")
        return self.prompts[name]

    def _prefixes(self, are_matches: bool) -> tuple[str, str]:
        """Of a row's first text, and of the others. Texts that match are a query and its documents."""
        if not are_matches:
            return self.prefix(), self.prefix()
        return self._prefix_among(_QUERY), self._prefix_among(_DOCUMENT)

    def _prefix_among(self, names: Sequence[str]) -> str:
        prompts = [self.prompts[name] for name in names if name in self.prompts]
        return next(filter(None, prompts), self.prefix() if self.default_fills_in else "")

    def details(
        self,
        engine: Engine,
        texts: Sequence[str],
        lines: Sequence[int],
        per_token: bool = False,
        prefix: str | None = None,
    ) -> list[Prediction]:
        """Each text's embedding as its `prediction`, with any notices."""
        return self._embed(engine, texts, self.prefix(prefix=prefix), per_token)

    def _embed(
        self, engine: Engine, texts: Sequence[str], prefix: str, per_token: bool = False, noun: str = "text"
    ) -> list[Prediction]:
        sequences, cut = self._cut(texts, prefix)
        notices = self._unknown_text(texts, sequences, noun)
        for i in cut:
            notices[i].append(truncated(self, noun))
        vectors = self.vectors(engine, sequences, per_token, prefix)
        return [with_notices({"prediction": each}, own) for each, own in zip(vectors, notices, strict=True)]

    def _cut(
        self, texts: Sequence[str], prefix: str, encode: Encode | None = None
    ) -> tuple[list[list[int]], list[int]]:
        return cut_to_fit(self, [[(prefix + text).strip()] for text in texts], self.truncation_side, encode)

    def _unknown_text(
        self, texts: Sequence[str], sequences: list[list[int]], noun: str = "text"
    ) -> list[list[Notice]]:
        most = most_characters(self)
        read = [text[kept(text, most, self.truncation_side)] for text in texts]
        return unknown_text(self, read, sequences, noun)

    def vectors(
        self, engine: Engine, sequences: Sequence[Any], per_token: bool = False, prefix: str = ""
    ) -> list[NDArray[np.float32]]:
        """The `sequences` hold the `prefix` already."""
        pooler, unpooled = self.pooler, self.unpooled(prefix)

        def run(_: list[int], batch: list[Any]) -> list[NDArray[np.float32]]:
            tokens = by_sequence(finite(engine.embeddings(batch), "embeddings"), list(map(len, batch)))
            return tokens if per_token else [pooler.of(own[unpooled:]) for own in tokens]

        return encoder_pass(engine, sequences, run)

    def unpooled(self, prefix: str) -> int:
        """How many first tokens pooling leaves out: the prefix's, and the special ones before them."""
        if self.include_prompt or not prefix:
            return 0
        ids = self.tokenizer.encode(prefix)
        ends_in_special = bool(ids) and ids[-1] in self.tokenizer.special_tokens.values()
        return len(ids) - ends_in_special

    @property
    def pooler(self) -> Pooling:
        return self._pooler_for(self._prefixes(are_matches=False))

    def _pooler_for(self, prefixes: tuple[str, str]) -> Pooling:
        unpooled = None if self.include_prompt else (self.unpooled(prefixes[0]), self.unpooled(prefixes[1]))
        return Pooling(self.pooling, self.normalise, self.features, unpooled)

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        files.modules.check_pooling_is_known()
        usual = {"pooling": "last"} if isinstance(files.family, DecoderFamily) else {}
        limits = {"max_length": files.max_length, "truncation_side": files.vocabulary.truncation_side}
        return limits | (files.modules.embedder or usual)

    def hub_settings(self) -> HubSettings:
        return HubSettings(tokenizer={"truncation_side": self.truncation_side})

    def add_hub_files(self, folder: Path, model: Model, origin: dict[str, Any]) -> None:
        write_embedder(folder, model.config.width, self.describe()["task_config"])

    def client_program(self) -> Program:
        prefix = self.prefix()
        kept = f"[-{room(self)}:]" if self.truncation_side == "left" else f"[:{room(self)}]"
        if self.include_prompt:
            prompted = f"({quoted(prefix)} + text)" if prefix else "text"
            return Program(_POOLED_BY_GRAPH.format(prompted=prompted, kept=kept), output="sentence_embedding")
        source = _POOLED_BY_CLIENT.format(
            prefix=quoted(prefix),
            kept=kept,
            unpooled=self.unpooled(prefix),
            pooled=_POOLED[self.pooling],
            normalised="(vector / np.linalg.norm(vector))" if self.normalise else "vector",
            features=self.features or "",
        )
        return Program(source, output="last_hidden_state")

    def web_task(self) -> WebTask:
        query, document = self._prefixes(are_matches=True)
        prefixes = {"plain": self.prefix(), "query": query, "document": document}
        prompts = {name: {"prefix": text, "unpooled": self.unpooled(text)} for name, text in prefixes.items()}
        kept = "pooling", "normalise", "features", "similarity", "truncation_side"
        return WebTask("embed", {"prompts": prompts} | {name: getattr(self, name) for name in kept})

    def client_answer(self, engine: Engine, example: str) -> Any:
        return self.details(engine, [example], [1])[0]["prediction"]

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        return {"embedding": self.client_answer(engine, text).tolist()}


def _are_matches(rows: Matches) -> bool:
    return rows.labels is None and rows.cosines is None
