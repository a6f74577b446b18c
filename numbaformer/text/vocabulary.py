"""Learning a vocabulary, and writing it in the format of `tokenizer.json`.

Byte-pair encoding (Sennrich, Haddow and Birch, 2016) over characters. A character that is not in the
vocabulary is spelled as its UTF-8 bytes, so any text survives the round trip. The merges are learned
here because the `tokenizers` library has had no trainers since version 1.0.
"""

import heapq
import re
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from numbaformer.text.steps import replacing, splitting

PAD, START, END, UNKNOWN = "<pad>", "<s>", "</s>", "<unk>"
CLS, SEP, MASK = "[CLS]", "[SEP]", "[MASK]"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
RESERVED = 3 + len(BYTES)
SMALLEST_WITH_BYTES = 300  # below this the bytes would leave no room for anything else

# A word or one punctuation mark, with the space before it. Marks never merge, so no text can spell a
# special token. Python's `re` and the library's engine must read this pattern alike.
MARKS = r"!-/:-@\[-`{-~" + "¡«»¿\u2010-\u2027\u3001-\u3003\u3008-\u3011！（），．：；？"
_PIECE = f" ?[^ \n{MARKS}]+| ?[{MARKS}]|[ \n]"
_SPLITTER = splitting(_PIECE)
_SPACER = {"type": "Prepend", "prepend": " "}

Pair = tuple[str, str]


class Template(NamedTuple):
    """A vocabulary's special tokens, and where they go round a text A or a pair A and B."""

    specials: tuple[str, ...]
    single: tuple[str, ...]
    pair: tuple[str, ...]
    spaced: bool = False  # whether a text's first word gets a space too, and so the tokens of any other


TEMPLATES = {
    "sentences": Template((PAD, START, END), ("A", END), ("A", END, "B", END), spaced=True),
    "encoder": Template((PAD, CLS, SEP, MASK), (CLS, "A", SEP), (CLS, "A", SEP, "B", SEP)),
    "stream": Template((PAD, START, END), ("A",), ("A", "B")),
}


def learn_vocabulary(texts: Iterable[str], size: int, template: Template, *, merge: bool) -> dict[str, Any]:
    """The contents of a `tokenizer.json` with at most `size` tokens: characters, and merges if asked for."""
    pattern, prefix = re.compile(_PIECE), " " if merge and template.spaced else ""
    words = Counter(word for text in texts for word in pattern.findall(prefix + text))
    characters: Counter[str] = Counter()
    for word, count in words.items():
        for character in word:
            characters[character] += count
    tokens = [*template.specials, *(BYTES if size >= SMALLEST_WITH_BYTES else [UNKNOWN])]
    alphabet = sorted(characters, key=lambda character: (-characters[character], character))
    tokens += alphabet[: size - len(tokens)]
    merges = learn_merges(words, size - len(tokens)) if merge else []
    tokens += [left + right for left, right in merges]
    return _specification(list(dict.fromkeys(tokens)), merges, prefix, template)


def space_before(specification: dict[str, Any]) -> str | None:
    """What a vocabulary of ours puts before a composed text: a space or nothing. None for any other."""
    steps = specification["normalizer"].get("normalizers")
    ours = (
        specification.get("pre_tokenizer") == _SPLITTER
        and steps in ([{"type": "NFC"}], [{"type": "NFC"}, _SPACER])
        and (specification.get("post_processor") or {}).get("type") == "TemplateProcessing"
        and all(token["special"] for token in specification.get("added_tokens", []))
    )
    if not ours:
        return None
    return " " if _SPACER in steps else ""


def learn_merges(word_counts: Mapping[str, int], most: int) -> list[Pair]:
    """Join the commonest pair of neighbours, up to `most` times, while some pair occurs twice.

    The words lie end to end as a linked list, and each pair knows its places. So a merge costs only as much
    as the pair occurs, however long the words are.
    """
    symbols, weights = [""], array("q", [0])  # "" is the gap between words, or a symbol that has been merged
    for word, count in word_counts.items():
        symbols += [*map(sys.intern, word), ""]
        weights.extend([count] * (len(word) + 1))
    before, after = array("i", range(-1, len(symbols) - 1)), array("i", range(1, len(symbols) + 1))
    counts: Counter[Pair] = Counter()
    places: defaultdict[Pair, array[int]] = defaultdict(lambda: array("i"))  # where a pair has stood
    changed: set[Pair] = set()

    def tally(left: int, sign: int) -> None:
        pair = symbols[left], symbols[after[left]]
        if pair[0] and pair[1]:
            counts[pair] += sign * weights[left]
            changed.add(pair)
            if sign > 0:
                places[pair].append(left)

    for place in range(len(symbols) - 1):
        tally(place, 1)
    queue, merges = list[tuple[int, Pair]](), list[Pair]()
    while len(merges) < most:
        while changed:
            if counts[pair := changed.pop()] > 1:
                heapq.heappush(queue, (-counts[pair], pair))
        if not queue:
            break
        negated, best = heapq.heappop(queue)
        if -negated != counts[best]:
            continue  # every change of a count queues a new entry, so this one is stale
        merges.append(best)
        joined = best[0] + best[1]
        for left in sorted(places.pop(best)):
            if symbols[left] == best[0] and symbols[right := after[left]] == best[1]:
                for place in (before[left], left, right):
                    tally(place, -1)
                symbols[left], symbols[right] = joined, ""
                after[left], before[after[right]] = after[right], left
                tally(before[left], 1)
                tally(left, 1)
    return merges


def _specification(tokens: list[str], merges: list[Pair], prefix: str, template: Template) -> dict[str, Any]:
    """The special tokens are not "added tokens", which the library would look for in the text.

    The template adds them and the decoder removes them, so that the file alone, with no
    option set, keeps a literal `</s>` as text.
    """
    ids = {token: index for index, token in enumerate(tokens)}

    def spelled(parts: tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            {
                "SpecialToken" if part in template.specials else "Sequence": {
                    "id": part,
                    "type_id": int("B" in parts[: i + 1]),
                }
            }
            for i, part in enumerate(parts)
        ]

    decoders: list[dict[str, Any]] = [
        *(replacing(token, "") for token in template.specials),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": len(prefix), "stop": 0},
    ]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": dict(_SPACER) if prefix else None,
        "pre_tokenizer": dict(_SPLITTER),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": spelled(template.single),
            "pair": spelled(template.pair),
            "special_tokens": {
                token: {"id": token, "ids": [ids[token]], "tokens": [token]}
                for token in template.specials
                if token in template.pair
            },
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": UNKNOWN if UNKNOWN in ids else None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": UNKNOWN not in ids,
            "ignore_merges": False,
            "vocab": ids,
            "merges": [list(pair) for pair in merges],
        },
    }
