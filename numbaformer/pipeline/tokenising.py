"""The first stages of training: read the data, choose a vocabulary and tokenise. A run caches the result."""

import logging
from dataclasses import replace
from pathlib import Path

from numbaformer.data import cache
from numbaformer.data.sample import sampled
from numbaformer.data.sources import paths_of
from numbaformer.errors import InputError
from numbaformer.pipeline.new_tokens import add_rows
from numbaformer.tasks.base import Job, Task
from numbaformer.tasks.spelling import Texts, check_spelling
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.vocabulary import RESERVED
from numbaformer.text.words import without_word_cuts

log = logging.getLogger(__name__)

_SAMPLE = 10_000_000  # characters that a vocabulary is learned from


def tokenised(kind: type[Task], job: Job) -> tuple[Task, cache.Arrays, int | None]:
    """The task, its ids, and a learned vocabulary's size. The base model gets rows for any new tokens."""
    task, arrays, size = _from_cache_or_data(kind, job)
    if job.base:
        add_rows(job.base, task.tokenizer, job.settings.seed)
    return task, arrays, size


def _from_cache_or_data(kind: type[Task], job: Job) -> tuple[Task, cache.Arrays, int | None]:
    loader, asked, key = job.loader, job.settings.vocab_size, _key(kind, job)
    path = loader.folder and loader.folder / cache.CACHE
    # A run that resumes asks for the size that was chosen for it.
    if path and key and (kept := cache.load(path, key)) and asked in kept[0]["vocab_sizes"]:
        facts, arrays = kept
        loader.notes, loader.warnings = [*facts["notes"], f"The ids come from {path}."], facts["warnings"]
        task = kind.build(Tokenizer(facts["tokenizer"]), **facts["task_config"])
        return task, arrays, facts["vocab_sizes"][-1]
    writer = cache.Writer(loader.folder)
    try:
        corpus = kind.read(job)
        tokenizer, size = _vocabulary(kind, job, corpus.texts)
        if not kind.answers:  # such a task checks each of its two sides
            check_spelling(kind, job, tokenizer, "texts", corpus.texts)
        task = kind.tokenise(job, corpus, tokenizer, writer)
        task = replace(task, columns=loader.reading.remembered)
        loader.summarise(corpus.noun, corpus.label_noun)
        if path and key and not writer.is_small and "validation" in corpus.parts:
            facts = {
                "key": key,
                "vocab_sizes": [asked, size],
                "notes": loader.notes,
                "warnings": loader.warnings,
            }
            writer.save(path, {**facts, **task.describe(), "tokenizer": task.tokenizer.specification})
            if kept := cache.load(path, key):
                return task, kept[1], size
        return task, writer.arrays(), size
    except OSError as error:
        raise InputError(f"cannot tokenise into {loader.folder or 'a file'}: {error.strerror}") from None


def _key(kind: type[Task], job: Job) -> str | None:
    """Everything that shapes the ids, but for the vocabulary's size. Rows in memory have no key."""
    loader, settings, base = job.loader, job.settings, job.base
    files, valid_files = paths_of(loader.data), [] if loader.valid is None else paths_of(loader.valid)
    if loader.folder is None or files is None or valid_files is None:
        return None
    own = [] if settings.tokenizer in (None, "bpe", "characters") else [str(settings.tokenizer)]
    return cache.key_of(
        files + valid_files + own,
        (len(files), settings.exact_labels, settings.label_separator, settings.prefix, settings.keep_labels),
        loader.valid is None
        and (1 if settings.folds is None else settings.folds) * ("folds" in kind.own_options),
        (kind.name, loader.reading, job.max_length, settings.seed, settings.preset, settings.tokenizer),
        base and (base.task.tokenizer.to_json(), base.task.describe(), base.model.config.segments),
        (bool(settings.lora), job.is_own_model),  # which bear on how the vocabulary grows
    )


def _vocabulary(kind: type[Task], job: Job, texts: Texts) -> tuple[Tokenizer, int | None]:
    """The base model's, or a file's, or one learned from the training texts, which are gone over twice."""
    choice, size = job.settings.tokenizer or "", job.settings.vocab_size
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
