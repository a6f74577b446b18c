"""The first two stages of training: read the data, and encode it. A run caches the result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from numbaformer.data import cache
from numbaformer.data.label_names import read_label_names
from numbaformer.data.media import stamps
from numbaformer.data.sample import sampled
from numbaformer.data.sources import paths_of
from numbaformer.errors import InputError
from numbaformer.pipeline.inheritance import family_of_base, inherited
from numbaformer.pipeline.new_tokens import add_rows
from numbaformer.recipes.base import Setup
from numbaformer.tasks.base import Corpus, Dataset, Job, Task
from numbaformer.tasks.common.files import FileTask
from numbaformer.tasks.common.spelling import Texts, check_spelling
from numbaformer.text.absent import NoTokenizer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import RESERVED
from numbaformer.text.words import without_word_cuts

log = logging.getLogger(__name__)

_SAMPLE = 10_000_000  # characters that a vocabulary is learned from


class Ids(NamedTuple):
    """What the cache keeps."""

    task: Task
    arrays: cache.Arrays
    vocab_size: int | None  # if the vocabulary was learned


class Items(NamedTuple):
    corpus: Corpus
    key: str | None  # under which their ids may be cached. It is taken before the files are read


class EncodedData(NamedTuple):
    task: Task
    dataset: Dataset
    vocab_size: int | None
    setup: Setup


def read(kind: type[Task], job: Job) -> Items | Ids:
    """The data's items; or their ids, if the run's folder has those already."""
    loader, key = job.loader, _key(kind, job)
    if loader.folder and key and (kept := cache.load(loader.folder / cache.CACHE, key)):
        facts, arrays = kept
        # A run that resumes asks for the size that was chosen for it.
        if job.settings.vocab_size in facts["vocab_sizes"]:
            loader.notes = [*facts["notes"], f"The ids come from {loader.folder / cache.CACHE}."]
            loader.warnings = facts["warnings"]
            tokenizer = Tokenizer(facts["tokenizer"]) if kind.reads_text else NoTokenizer()
            task = kind.build(tokenizer, **facts["task_config"])
            return Ids(task, arrays, facts["vocab_sizes"][-1])
    with _scratch_errors(job):
        return Items(kind.read(job), key)


def encode(kind: type[Task], job: Job, items: Items | Ids) -> EncodedData:
    """The examples, as the model reads them. The base model gets rows for any new tokens."""
    with _scratch_errors(job):
        task, arrays, vocab_size = items if isinstance(items, Ids) else _tokenise(kind, job, *items)
    if job.base:
        add_rows(job.base, task.tokenizer, job.settings.seed)
    for warning in job.loader.warnings:
        log.warning(warning)
    dataset = task.dataset(job, arrays)
    if dataset.train.shared and not _can_share_prefix(job):
        dataset = dataset._replace(train=replace(dataset.train, shared=0))

    setup = Setup(
        train=dataset.train,
        valid=dataset.valid,
        loss=dataset.loss,
        tokenizer=task.tokenizer if task.reads_text else None,
        labels=task.label_names,
        texts_at_once=task.texts_at_once,
        base=inherited(task, job.base) if job.base else None,
        is_own_model=job.is_own_model,
        resumes=job.resumed is not None,
        may_hold_out=job.loader.holds_out,
        is_valid_given=job.loader.valid is not None,
    )
    return EncodedData(task, dataset, vocab_size, setup)


@contextmanager
def _scratch_errors(job: Job) -> Iterator[None]:
    """Large data is spooled to the disk, which may be full."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot tokenise into {job.loader.folder or 'a file'}: {error.strerror}") from None


def _tokenise(kind: type[Task], job: Job, corpus: Corpus, key: str | None) -> Ids:
    loader, writer = job.loader, cache.Writer(job.loader.folder)
    tokenizer, size = _vocabulary(kind, job, corpus.texts)
    if kind.reads_text and not kind.answers:  # a task that answers checks each of its two sides
        check_spelling(kind, job, tokenizer, "texts", corpus.texts)
    task = kind.tokenise(job, corpus, tokenizer, writer)
    task = replace(task, columns=loader.reading.remembered)
    loader.summarise(corpus.noun, corpus.label_noun)

    if loader.folder and key and not writer.is_small and "validation" in corpus.parts:
        facts = {
            "key": key,
            "vocab_sizes": [job.settings.vocab_size, size],
            "notes": loader.notes,
            "warnings": loader.warnings,
            "tokenizer": task.tokenizer.specification,
        }
        writer.save(loader.folder / cache.CACHE, facts | task.describe())
        if kept := cache.load(loader.folder / cache.CACHE, key):
            return Ids(task, kept[1], size)
    return Ids(task, writer.arrays(), size)


def _can_share_prefix(job: Job) -> bool:
    """Only if its tokens mix in self-attention alone, which a user's own layers do not promise."""
    family = family_of_base(job.base)
    if job.base is None or job.is_own_model or (family and not family.__module__.startswith("numbaformer.")):
        return False
    config = job.base.model.config
    rates = [rate for name, rate in vars(config).items() if name.endswith("dropout")]
    has_dropout = any(rates) if job.settings.dropout is None else job.settings.dropout > 0
    return not (has_dropout or config.recurrence)


def _key(kind: type[Task], job: Job) -> str | None:
    """Everything that shapes the ids, but for the vocabulary's size. Rows in memory have no key."""
    loader, settings, base = job.loader, job.settings, job.base
    files, valid_files = paths_of(loader.data), [] if loader.valid is None else paths_of(loader.valid)
    if loader.folder is None or files is None or valid_files is None:
        return None
    own = [] if settings.tokenizer in (None, "bpe", "characters") else [str(settings.tokenizer)]
    folds = 1 if settings.folds is None else settings.folds
    holding_out = folds if kind.takes("folds") else 0, settings.rehearse, settings.drop_copies
    return cache.key_of(
        files + valid_files + own,
        (len(files), settings.exact_labels, settings.label_separator, settings.prefix, settings.keep_labels),
        settings.labels and read_label_names(settings.labels),
        (settings.language, settings.window_seconds),
        holding_out if loader.valid is None else None,
        (kind.name, loader.reading, job.max_length, settings.seed, settings.preset, settings.tokenizer),
        base
        and (
            kind.reads_text and base.task.tokenizer.to_json(),
            base.task.describe(),
            base.model.config.segments,
        ),
        _named_files(kind, job, files + valid_files),
        (bool(settings.lora), job.is_own_model),  # which bear on how the vocabulary grows
    )


def _named_files(kind: type[Task], job: Job, paths: list[str]) -> list[str]:
    """A table of paths may stay the same while the files that it names change."""
    if not issubclass(kind, FileTask):
        return []
    return [stamps(path, kind.media, job.loader.reading) for path in map(Path, paths) if path.is_file()]


def _vocabulary(kind: type[Task], job: Job, texts: Texts) -> tuple[Tokenizer, int | None]:
    """The base model's, or a file's, or one learned from the training texts, which are gone over twice."""
    choice, size = job.settings.tokenizer or "", job.settings.vocab_size
    if not kind.reads_text:
        return NoTokenizer(), None
    if job.resumed:
        return without_word_cuts(job.resumed.tokenizer), size
    if job.base:
        return without_word_cuts(job.base.task.tokenizer), size
    if choice not in ("bpe", "characters"):
        if not Path(choice).exists():
            raise InputError(f"tokenizer must be bpe, characters or a file, but there is no {choice}")
        if size is not None:
            raise InputError("vocab_size applies to a learned vocabulary, not to a tokenizer from a file")
        return without_word_cuts(Tokenizer.load(choice)), size
    characters = sum(map(len, texts()))
    if characters <= _SAMPLE:
        sample = list(texts())
    else:
        log.info(f"Tokenising {characters:,} characters, which takes a while the first time.")
        sample = list(sampled(texts(), _SAMPLE / characters, job.settings.seed))
        job.loader.notes.append(
            f"Learned the vocabulary from a sample of {sum(map(len, sample)):,} characters."
        )
    # A merge for every 380 characters of text leaves the rarest token enough examples to be learned.
    unmerged, most = RESERVED + len(set().union(*sample, " ")), kind.preset(job.settings.preset).vocab_size
    size = size or unmerged + max(500, min(characters // 380, most - unmerged))
    return Tokenizer.learn(sample, size, characters=choice == "characters", template=kind.template), size
