"""Learning a vocabulary, and writing it in the format of `tokenizer.json`.

Byte-pair encoding (Sennrich, Haddow and Birch, 2016) over characters. A character that is not in the
vocabulary is spelled as its UTF-8 bytes, so any text survives the round trip. The merges are learned
here because the `tokenizers` library has had no trainers since version 1.0.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

PAD, START, END, UNKNOWN = "<pad>", "<s>", "</s>", "<unk>"
CLS, SEP, MASK = "[CLS]", "[SEP]", "[MASK]"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
RESERVED = 3 + len(BYTES)
SMALLEST_WITH_BYTES = 300  # below this the bytes would leave no room for anything else

# A word or one punctuation mark, with the space before it. Marks never merge, so no text can spell a
# special token. Python's `re` and the library's engine must read this pattern alike.
MARKS = r"!-/:-@\[-`{-~" + "¡«»¿\u2010-\u2027\u3001-\u3003\u3008-\u3011！（），．：；？"
_PIECE = f" ?[^ \n{MARKS}]+| ?[{MARKS}]|[ \n]"
_SPLITTER = {"type": "Split", "pattern": {"Regex": _PIECE}, "behavior": "Isolated", "invert": False}
_SPACER = {"type": "Prepend", "prepend": " "}

Pair = tuple[str, str]


class Framing(NamedTuple):
    """A vocabulary's special tokens, and where they go round a text A or a pair A and B."""

    specials: tuple[str, ...]
    single: tuple[str, ...]
    pair: tuple[str, ...]
    spaced: bool = False  # whether a text's first word gets a space too, and so the tokens of any other


FRAMINGS = {
    "sentences": Framing((PAD, START, END), ("A", END), ("A", END, "B", END), spaced=True),
    "encoder": Framing((PAD, CLS, SEP, MASK), (CLS, "A", SEP), (CLS, "A", SEP, "B", SEP)),
    "stream": Framing((PAD, START, END), ("A",), ("A", "B")),
}


def learn_vocabulary(texts: Iterable[str], size: int, framing: Framing, *, merge: bool) -> dict[str, Any]:
    """The contents of a `tokenizer.json` with at most `size` tokens: characters, and merges if asked for."""
    pattern, prefix = re.compile(_PIECE), " " if merge and framing.spaced else ""
    words = Counter(word for text in texts for word in pattern.findall(prefix + text))
    characters: Counter[str] = Counter()
    for word, count in words.items():
        for character in word:
            characters[character] += count
    tokens = [*framing.specials, *(BYTES if size >= SMALLEST_WITH_BYTES else [UNKNOWN])]
    alphabet = sorted(characters, key=lambda character: (-characters[character], character))
    tokens += alphabet[: size - len(tokens)]
    merges = learn_merges(words, size - len(tokens)) if merge else []
    tokens += [left + right for left, right in merges]
    return _specification(list(dict.fromkeys(tokens)), merges, prefix, framing)


def space_before(specification: dict[str, Any]) -> str | None:
    """What a vocabulary of ours puts before a text: a space or nothing. None for any other."""
    ours = (
        specification.get("pre_tokenizer") == _SPLITTER
        and specification.get("normalizer") in (None, _SPACER)
        and (specification.get("post_processor") or {}).get("type") == "TemplateProcessing"
        and all(token["special"] for token in specification.get("added_tokens", []))
    )
    return " " * bool(specification.get("normalizer")) if ours else None


def learn_merges(word_counts: Mapping[str, int], most: int) -> list[Pair]:
    """Join the commonest pair of neighbours, up to `most` times, while some pair occurs twice."""
    words, weights = [list(word) for word in word_counts], list(word_counts.values())
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[int]] = defaultdict(set)  # the words in which a pair has been seen
    for index, word in enumerate(words):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            holders[pair].add(index)
    queue = [(-count, pair) for pair, count in counts.items()]
    heapq.heapify(queue)
    merges: list[Pair] = []
    while queue and len(merges) < most:
        negated, best = heapq.heappop(queue)
        if -negated != counts[best]:
            continue  # every change of a count queues a new entry, so this one is stale
        if -negated < 2:
            break
        merges.append(best)
        changes: defaultdict[Pair, int] = defaultdict(int)
        for index in holders.pop(best):
            for pair in pairwise(words[index]):
                changes[pair] -= weights[index]
            words[index] = _join(words[index], best)
            for pair in pairwise(words[index]):
                changes[pair] += weights[index]
                holders[pair].add(index)
        for pair, change in changes.items():
            if change:
                counts[pair] += change
                heapq.heappush(queue, (-counts[pair], pair))
    return merges


def _join(word: list[str], pair: Pair) -> list[str]:
    joined: list[str] = []
    for symbol in word:
        if symbol == pair[1] and joined and joined[-1] == pair[0]:
            joined[-1] += symbol
        else:
            joined.append(symbol)
    return joined


def _specification(tokens: list[str], merges: list[Pair], prefix: str, framing: Framing) -> dict[str, Any]:
    """The special tokens are not "added tokens", which the library would look for in the text.

    The template adds them and the decoder removes them, so that the file alone, with no
    option set, keeps a literal `</s>` as text.
    """
    ids = {token: index for index, token in enumerate(tokens)}

    def template(parts: tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            {
                "SpecialToken" if part in framing.specials else "Sequence": {
                    "id": part,
                    "type_id": int("B" in parts[: i + 1]),
                }
            }
            for i, part in enumerate(parts)
        ]

    decoders: list[dict[str, Any]] = [
        *({"type": "Replace", "pattern": {"String": token}, "content": ""} for token in framing.specials),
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
            "single": template(framing.single),
            "pair": template(framing.pair),
            "special_tokens": {
                token: {"id": token, "ids": [ids[token]], "tokens": [token]}
                for token in framing.specials
                if token in framing.pair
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
