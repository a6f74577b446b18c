"""Paragraphs to sentences, through sentencex, and their translations back to one line."""

import re
from collections.abc import Sequence

from numbaformer.text.words import CHINESE_JAPANESE

# Those whose rules differ most, in abbreviations and ordinal numbers. Any of them ends a Chinese sentence.
_LANGUAGES = "en", "de", "fr", "es", "it", "nl", "pt", "pl", "fi", "da", "ru"
UNSPACED = re.compile(f"[{CHINESE_JAPANESE}。！？]")


def split_sentences(text: str, language: str) -> list[str]:
    from sentencex import segment

    return [part.strip() for part in segment(language, text) if part.strip()] or [text]


def sentence_language(texts: Sequence[str]) -> str | None:
    """The language whose rules cut these texts least, or None if they are mostly several sentences each."""
    cut = {
        language: sum(len(split_sentences(text, language)) > 1 for text in texts) for language in _LANGUAGES
    }
    language = min(cut, key=cut.__getitem__)
    return language if 4 * cut[language] <= len(texts) else None


def join_sentences(sentences: Sequence[str]) -> str:
    """With a space between them, unless their script has none."""
    first, *others = sentences
    return first + "".join(
        text if UNSPACED.search(before[-2:]) else " " + text
        for before, text in zip(sentences, others, strict=False)
    )
