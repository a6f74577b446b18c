"""Whether a given vocabulary can spell a run's texts, and what a translator's must gain to do so."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from numbaformer.data.sample import sampled
from numbaformer.errors import InputError
from numbaformer.inference.truncation import MULTILINGUAL, is_multilingual, lost_shares
from numbaformer.notices import first_few
from numbaformer.tasks.base import Job, Task
from numbaformer.text import growth
from numbaformer.text.tokenizer import Tokenizer

Texts = Callable[[], Iterable[str]]

_CHECKED = 150_000  # characters of a side
_MOST_LETTERS_LOST, _MOST_CHARACTERS_LOST, _WORTH_A_NOTE = 0.1, 0.25, 0.01
_ANOTHER_SCRIPT = 0.25  # of the letters. A model that lacks more never learned the language
_COMMON = 0.05  # of the texts
_MOST_BLANKS, _LONGEST_BLANK = 200, 200  # different runs of white space that get a token, and their length
_NAMED = 12  # symbols in a message


def check_spelling(kind: type[Task], job: Job, tokenizer: Tokenizer, side: str, texts: Texts) -> None:
    """A model learns nothing from text that its vocabulary cannot spell. `side` names it, as "targets"."""
    if not (name := _given_vocabulary(job)) or tokenizer.unknown_id is None:
        return
    letters, characters = _lost(job, tokenizer, texts)
    share, unit = (letters, "letters") if letters >= characters else (characters, "characters")
    found = f"{share:.0%} of the {unit} in the training {side} are unknown to the vocabulary of {name}"
    if letters > _MOST_LETTERS_LOST or characters > _MOST_CHARACTERS_LOST:
        other = "a model that can spell them"
        if kind.template == "encoder" and letters > _MOST_LETTERS_LOST and not is_multilingual(tokenizer):
            other = f"a multilingual model, such as {MULTILINGUAL}"
        raise InputError(f"{found}, so it cannot learn them. Start --from {other}, or train from scratch")
    if share > _WORTH_A_NOTE:
        job.loader.notes.append(f"{found}.")


def grow_vocabulary(job: Job, tokenizer: Tokenizer, sources: Texts, targets: Texts) -> Tokenizer:
    """The vocabulary with a token for what a translator must write, or often read, and could not."""
    if not (name := _given_vocabulary(job)) or not growth.can_grow(tokenizer):
        return tokenizer
    if any(_lost(job, tokenizer, side)[0] > _ANOTHER_SCRIPT for side in (sources, targets)):
        return tokenizer  # which `check_spelling` refuses
    in_targets, in_sources = _unspelled(tokenizer, targets), _unspelled(tokenizer, sources)
    needed = [symbol for symbol in in_targets if _is_needed(tokenizer, symbol)]
    matters = sum(in_targets[symbol] for symbol in needed) >= _COMMON
    is_fixed = job.base is not None and job.is_own_model  # whose table only its own code can enlarge
    if is_fixed and matters:
        raise InputError(f"{name} cannot write {_listed(needed)}, and a model= of yours can gain no tokens")
    if is_fixed or (job.settings.lora and not matters):  # an adapter would have to hold the whole table
        if needed:
            job.loader.warnings.append(f"{name} cannot write {_listed(needed)}, which a few targets hold.")
        return tokenizer
    # A model knows the near spelling of the others well, so only a common one is worth a new token.
    common = [symbol for symbol, share in in_targets.items() if share >= _COMMON]
    read = [symbol for symbol, share in in_sources.items() if share >= _COMMON]
    symbols = list(dict.fromkeys([*needed, *common, *(s for s in read if growth.is_unknown(tokenizer, s))]))
    blanks = [symbol for symbol in symbols if symbol.isspace() and len(symbol) <= _LONGEST_BLANK]
    symbols = [symbol for symbol in symbols if not symbol.isspace()] + blanks[:_MOST_BLANKS]
    if not symbols:
        return tokenizer
    job.loader.notes.append(f"Added to the vocabulary of {name} what it could not spell: {_listed(symbols)}.")
    return growth.grown(tokenizer, symbols)


def _given_vocabulary(job: Job) -> str | None:
    """Its name, unless it was learned from these texts, or is kept by a run that resumes."""
    if job.resumed:
        return None
    if job.base:
        return job.base.name
    return None if job.settings.tokenizer in ("bpe", "characters") else job.settings.tokenizer


def _lost(job: Job, tokenizer: Tokenizer, texts: Texts) -> tuple[float, float]:
    """The shares of the letters, and of all the characters, in a sample."""
    probability = _CHECKED / max(1, sum(map(len, texts())))
    return lost_shares(tokenizer, " ".join(sampled(texts(), probability, job.settings.seed)))


def _unspelled(tokenizer: Tokenizer, texts: Texts) -> dict[str, float]:
    """Each symbol that the vocabulary does not give back, with the share of the texts that hold it."""
    counts, total = Counter[str](), 0
    for text in texts():
        counts.update(growth.symbols_of(text))
        total += 1
    ranked = sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
    return {symbol: counts[symbol] / total for symbol in ranked if not growth.spells(tokenizer, symbol)}


def _is_needed(tokenizer: Tokenizer, symbol: str) -> bool:
    """Whether nothing like it could be written, as a space can for two, or `...` for `…`."""
    return "\n" in symbol or "\t" in symbol or growth.is_unknown(tokenizer, symbol)


def _listed(symbols: Sequence[str]) -> str:
    return first_few([f"{symbol!r:.20}" for symbol in symbols], _NAMED, " ")
