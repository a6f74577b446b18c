"""Cutting raw text into the words that a tagger labels, here and inside its `tokenizer.json`.

A word is encoded by itself, with a space before it. A tagger's `tokenizer.json` puts that space at each
word's start, so that it gives the same ids from a whole text. Python's `re` and the library's engine must
therefore read these patterns alike.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from numbaformer.text.steps import splitting, substituting
from numbaformer.text.tokenizer import Tokenizer, normalizers
from numbaformer.text.unicode import composed, places_before_composing
from numbaformer.text.vocabulary import MARKS

# These scripts put no space where a name ends, so each of their characters stands alone.
CHINESE_JAPANESE = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_THAI_TO_KHMER = "\u0e00-\u109f\u1780-\u17ff"
_HANGUL = "\uac00-\ud7a3"
_PARTICLES = set("은는이가을를에의도와과로만") | {
    "에서",
    "으로",
    "에게",
}  # a Korean name takes them with no space
_PROCLITICS = set("وبلفكובלמהכש")  # words of one letter, which Arabic and Hebrew join to the next

_SYMBOLS = "\u20a0-\u20cf\u2190-\u2bff\U0001f000-\U0001faff"  # currencies, arrows and emoji
_JOINERS = "\ufe0f\u200d"  # inside emoji
_SIGNS = "\u20d0-\u20ff\ufe00-\ufe0e\U000e0020-\U000e01ef"  # a keycap's frame, selectors and a flag's tags
_FLAG = "\U0001f1e6-\U0001f1ff"  # two of these letters make one
_VIRAMAS = "\u094d\u09cd\u0acd\u0b4d\u0c4d\u0d4d\u1039\u17d2"  # each binds the next consonant to the last
_CONSONANTS = "\u0915-\u0939\u0958-\u095f\u0978-\u0d7f\u1000-\u102a\u1780-\u17b3"
_CLOSING = "\u3001-\u303f,;:!?"  # Chinese punctuation, some of which a normalizer turns into ASCII
_SPACES = "\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_MOST_AFFIXES, _COMMON = 50, 0.02  # and the share of the entities that must have one
_GAP = "\ue0ff"  # stands between characters while a `tokenizer.json` finds the words

_TIDY = substituting(f"[{_SPACES}]+", " ")


class WordRule(NamedTuple):
    """Words end at spaces, and a punctuation mark or a symbol is a word."""

    unspaced: str = CHINESE_JAPANESE  # characters that are words by themselves, with no space before them
    prefixes: str = ""  # letters that are cut from a word's start
    suffixes: Sequence[str] = ()  # endings that are cut from a word
    groups_posts: bool = False  # a link, a name with its @ or #, and an ending such as 's, are each one word
    extenders: str = ""  # characters that join the one before them. If any, no word splits a grapheme cluster
    drops_metaspace: bool = False  # whether unspaced words lose the ▁ that SentencePiece puts before a word

    @classmethod
    def usual(cls) -> "WordRule":
        """The rule for a new tagger, or for a checkpoint's."""
        return cls(extenders=_extenders(), drops_metaspace=True)

    def letter(self) -> str:
        joiners = "" if self.groups_posts else _JOINERS
        signs = _SIGNS if self.extenders else ""
        return f"[^{_SPACES}{MARKS}{self.unspaced}{_SYMBOLS}{joiners}{signs}]"

    def inside_cluster(self) -> str:
        """Matches between two characters that a reader sees as one, and between two flags."""
        places = (
            f"(?=[{self.extenders or _extenders()}])",
            f"(?<=\u200d)(?=[{_SYMBOLS}]|{self.letter()})",
            f"(?<=[{_FLAG}])(?=[{_FLAG}])",
            f"(?<=[{_VIRAMAS}])(?=[{_CONSONANTS}])",
        )
        return f"(?<=[^{_SPACES}])(?:{'|'.join(places)})"

    def affix(self) -> str:
        """Matches between a word's stem and its affixes, up to three on each side."""
        letter, endings = self.letter(), "|".join(self.suffixes)
        runs = (f"[{self.prefixes}]" * count for count in (1, 2, 3))
        cuts = [f"(?<={run})(?<!{letter}{run})" for run in runs if self.prefixes]
        if endings:
            cuts.append(f"(?=(?:{endings}){{1,3}}(?!{letter}))")
        return "|".join(cuts)

    def pattern(self, markers: Iterable[str] = ()) -> str:
        """Matches each word. A vocabulary's own `markers`, such as [T], stay whole."""
        if self.groups_posts:
            return self._post_pattern("")
        letter, whole = self.letter(), [re.escape(each) for each in sorted(markers, key=len, reverse=True)]
        if self.extenders:
            letters = f"(?!{self.affix()}){letter}" if self.affix() else f"{letter}+"
            more = f"(?<={letter}){letters}|(?=[^{_SPACES}]){self.inside_cluster()}."
            return "|".join([*whole, f"[^{_SPACES}](?:{more})*"])
        word = f"{letter}(?:(?!{self.affix()}){letter})*" if self.affix() else f"{letter}+"
        return "|".join([*whole, word, f"[^{_SPACES}]"])

    def _post_pattern(self, gap: str) -> str:
        """With `gap` between every two characters."""
        letter, alphanumeric = self.letter(), "A-Za-z0-9_"
        endings = "|".join(map(gap.join, ("s", "re", "ve", "ll", "d", "m", "t")))
        return (
            f"{gap.join('http')}(?:{gap}s)?{gap.join(['', *'://'])}(?:{gap}[!-~])*{gap}[{alphanumeric}/]"
            f"|['’]{gap}(?:{endings})(?!{gap}[{alphanumeric}])"
            f"|[@#](?:{gap}(?:{letter}|_))+"
            f"|{letter}(?:{gap}{letter})*"
            f"|[^{_SPACES}]"
        )

    def spacing(self) -> list[dict[str, Any]]:
        """The steps of a normalizer that leaves one space between words."""
        tidy: list[dict[str, Any]] = [_TIDY, {"type": "Strip", "strip_left": True, "strip_right": True}]
        if self.groups_posts:
            # The library can only replace what it matches, so each character is first given a gap to replace.
            last_gap = f"(?:{self._post_pattern(_GAP)})\\K{_GAP}"
            gaps = ("(?<=[^ ])", _GAP), (last_gap, " "), (_GAP, "")
            return [_TIDY, *(substituting(pattern, new) for pattern, new in gaps), *tidy]
        cut = "|".join(filter(None, [f"(?<!{self.letter()})|(?!{self.letter()})", self.affix()]))
        outside_cluster = f"(?!{self.inside_cluster()})" if self.extenders else ""
        return [*tidy, substituting(f"(?<=[^ ])(?=[^ ])(?:{cut}){outside_cluster}", " ")]


def learn_word_rule(texts: Iterable[tuple[str, list[tuple[int, int]]]]) -> WordRule:
    """A rule under which raw text has a word's edge wherever these texts' entities start and end."""
    rule = WordRule.usual()._replace(unspaced=CHINESE_JAPANESE + _THAI_TO_KHMER)
    ending, hangul = re.compile(f"(?<={rule.letter()}){rule.letter()}+"), re.compile(f"[{_HANGUL}]")
    before, after, count, particles = Counter[str](), Counter[str](), 0, 0
    for text, spans in texts:
        for start, end in spans:
            count += 1
            joined, following = ending.match(text, end), "".join(text[end : end + 4].split()[:1])
            particles += bool(hangul.match(text, end)) or following in _PARTICLES
            after.update([joined[0]] if joined and joined[0].isalpha() else [])
            before.update(_PROCLITICS.intersection(text[max(0, start - 3) : start].split()[-1:]))
    least = max(2, _COMMON * count)
    if particles >= min(least, max(1, count / 4)):
        rule = rule._replace(unspaced=rule.unspaced + _HANGUL)
    endings = [each for each, n in after.most_common() if n > 1 and re.fullmatch(f"{rule.letter()}+", each)]
    return rule._replace(
        prefixes="".join(sorted(before)) if before.total() >= least else "",
        suffixes=endings[:_MOST_AFFIXES] if sum(map(after.__getitem__, endings)) >= least else [],
    )


def word_spans(text: str, pattern: str) -> list[tuple[int, int]]:
    """Where each word starts and ends. The words are the composed text's, and the places are in `text`."""
    places = places_before_composing(text)
    return [(places[word.start()], places[word.end()]) for word in re.finditer(pattern, composed(text))]


def adds_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word has the same tokens with a space before it as without."""
    one, two = tokenizer.encode_batch(["a", "a a"], special_tokens=False)
    return two == one + one


def for_single_words(tokenizer: Tokenizer, rule: WordRule) -> Tokenizer:
    """The one that encodes each word."""
    tokenizer = without_word_cuts(tokenizer)
    splitter = tokenizer.specification.get("pre_tokenizer") or {}
    has_metaspace = any(step.get("type") == "Metaspace" for step in splitter.get("pretokenizers", [splitter]))
    if not (rule.drops_metaspace and has_metaspace and adds_spaces(tokenizer)):
        return tokenizer
    dropping = splitting(f"▁(?=[{rule.unspaced}{_CLOSING}])", "Removed")
    splitter = {"type": "Sequence", "pretokenizers": [splitter, dropping]}
    return Tokenizer({**tokenizer.specification, "pre_tokenizer": splitter})


def with_word_cuts(tokenizer: Tokenizer, rule: WordRule) -> Tokenizer:
    """One that gives a whole text the ids that its words have one by one."""
    tokenizer = for_single_words(tokenizer, rule)
    specification, steps = tokenizer.specification, rule.spacing()
    splitter = specification.get("pre_tokenizer")
    if not adds_spaces(tokenizer):
        steps.append({"type": "Prepend", "prepend": " "})
        if rule.extenders:  # a word may hold several unspaced characters, so only its space shows its start
            apart = splitting(f" (?=[{rule.unspaced}])", "Removed")
        else:
            steps.append(substituting(f" (?=[{rule.unspaced}])", ""))
            apart = splitting(f"[{rule.unspaced}]")
        splitter = {"type": "Sequence", "pretokenizers": [apart, *filter(None, [splitter])]}
    own = [step for step in normalizers(specification) if step["type"] != "NFC"]
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Sequence", "normalizers": steps}, *own]}
    return Tokenizer({**specification, "normalizer": normalizer, "pre_tokenizer": splitter})


def without_word_cuts(tokenizer: Tokenizer) -> Tokenizer:
    specification = tokenizer.specification
    steps, splitter = normalizers(specification), specification.get("pre_tokenizer")
    if not (cuts := [step for step in steps if step.get("normalizers", [])[:1] == [_TIDY]]):
        return tokenizer
    if any(step["type"] == "Prepend" for step in cuts[0]["normalizers"]):
        splitter = next(iter(specification["pre_tokenizer"]["pretokenizers"][1:]), None)
    elif _drops_metaspace(splitter or {}):
        splitter = specification["pre_tokenizer"]["pretokenizers"][0]
    own = [step for step in steps if step not in cuts and step["type"] != "NFC"]
    normalizer = own[0] if len(own) == 1 else {"type": "Sequence", "normalizers": own}
    return Tokenizer({**specification, "normalizer": normalizer, "pre_tokenizer": splitter})


def _drops_metaspace(splitter: dict[str, Any]) -> bool:
    last = (splitter.get("pretokenizers") or [splitter])[-1]
    return str(last.get("pattern", {}).get("Regex")).startswith("▁(?=")


@cache
def _extenders() -> str:
    """As ranges, since `re` and JavaScript do not know Unicode's property. A tagger stores them."""
    import regex

    characters = "".join(map(chr, chain(range(0x20000), range(0xE0000, 0xE1000))))
    runs = regex.findall(r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}]+", characters)
    return "".join(run if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
