"""Rewriting the prose of a Markdown or plain document, and leaving all the rest of it as it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

from numbaformer.text.sentences import join_sentences

Rewrite: TypeAlias = Callable[[list[str], list[int]], list[str]]
"""From some texts, and the lines of the document on which they start, to as many new texts."""

_FRONT_MATTER = re.compile(r"\A---\r?\n[\w-]+:.*?\n(---|\.\.\.)\r?$", re.DOTALL | re.MULTILINE)
_CHECK_BOX = re.compile(r"\[[ xX]\] ")
_ENDS_A_SENTENCE = re.compile(r"""[.!?:。！？：]["'”’)）]*$""")
_HARD_BREAK = re.compile(r"(  |\\)$")
_EMPHASIS = re.compile(r"(\*{1,3}|~~|(?<!\w)_{1,3})(?=[^\s*_])(.{1,2000}?)(?<=\S)\1(?!(?<=_)\w)")
_ADDRESS = r"(?:\((?:[^()]|\([^()]*\)){0,2000}\)|\[[^\[\]]{0,200}\])"
_VERBATIM = re.compile(
    "|".join(
        [
            r"(?<!`)(?P<ticks>`+)(?!`).{1,2000}?(?<!`)(?P=ticks)(?!`)",  # code
            rf"\[?!\[[^\[\]]{{0,2000}}\]{_ADDRESS}(?:\]{_ADDRESS})?",  # a picture, perhaps in a link
            rf"\[(?P<words>[^\[\]]{{1,2000}})\](?P<address>{_ADDRESS})",  # a link
            r"\[\^[^\[\]\s]{1,200}\]",  # a footnote's mark
            r"<[A-Za-z/!][^<>]{0,2000}>",  # HTML, or an address
            r"https?://[!-;=?-~]*[\w/]",
        ]
    ),
    re.ASCII,
)


class Block(NamedTuple):
    """Prose that runs on: a heading, a cell, or the wrapped lines of a paragraph or of an item."""

    start: int
    end: int
    text: str  # on one line
    line: int
    is_cell: bool


def rewrite_prose(document: str, rewrite: Rewrite) -> str:
    """Each block comes back on one line."""
    blocks = list(_blocks(document))
    rewritten = _rewrite_inline([each.text for each in blocks], [each.line for each in blocks], rewrite)
    parts, place = [], 0
    for block, text in zip(blocks, rewritten, strict=True):
        parts += [document[place : block.start], text.replace("|", r"\|") if block.is_cell else text]
        place = block.end
    return "".join(parts) + document[place:]


def _blocks(document: str) -> Iterator[Block]:
    """The parser tells the lines and the content of each block, which is then looked for in those lines."""
    from markdown_it import MarkdownIt

    line_starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", document)), len(document)]
    place = matter.end() if (matter := _FRONT_MATTER.match(document)) else 0
    parser, lines, opened = MarkdownIt("commonmark").enable("table").disable("inline"), [0, 0], ""
    for token in parser.parse(document):
        lines = token.map or lines
        is_cell, opened = opened in ("th_open", "td_open"), token.type
        if token.type != "inline":
            continue
        content = token.content[len(box[0]) :] if (box := _CHECK_BOX.match(token.content)) else token.content
        place, stop = max(place, line_starts[lines[0]]), line_starts[lines[1]]
        for number, wrapped in _runs(content.split("\n"), lines[0] + 1):
            starts = []
            for line in wrapped:
                spelled = line.replace("|", r"\|") if is_cell else line
                starts.append(document.find(spelled, place, stop))
                place = max(place, starts[-1] + len(spelled)) if starts[-1] >= 0 else place
            if min(starts) >= 0:
                yield Block(starts[0], place, join_sentences(wrapped), number, is_cell)


def _runs(lines: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
    """A paragraph's lines in runs, each with its line's number. A break between two sentences is kept."""
    run: list[str] = []
    for index, line in enumerate(lines):
        run.append(line.removesuffix("\\").strip())
        following = lines[index + 1].lstrip() if index + 1 < len(lines) else None
        ends_a_sentence = _ENDS_A_SENTENCE.search(run[-1][-8:]) and not (following or "")[:1].islower()
        if following is None or ends_a_sentence or _HARD_BREAK.search(line[-2:]):
            yield first + index + 1 - len(run), run
            run = []


class _Inline:
    """A text, as its prose and the verbatim parts between: code, links and the like."""

    def __init__(self, text: str) -> None:
        whole = _EMPHASIS.match(text)
        self.mark = whole[1] if whole and whole.end() == len(text) else ""  # of emphasis on all of it
        text = text[len(self.mark) : len(text) - len(self.mark)]
        self.verbatim = list(_VERBATIM.finditer(text))
        letter = next((each for each in "XQZ" if not re.search(rf"{each}\d", text)), "X")
        self.names = [f"{letter}{number}" for number in range(1, len(self.verbatim) + 1)]
        self.name_pattern = re.compile(rf"{letter}\d+")

        edges = [0, *chain.from_iterable(match.span() for match in self.verbatim), len(text)]
        prose = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        # The words of a new text do not line up with the old ones, so emphasis on some of them is dropped.
        self.prose = _EMPHASIS.sub(r"\2", "\0".join(prose)).split("\0")

    def with_names(self) -> str:
        """Each verbatim part has a name such as X1, which a model will usually copy."""
        return _interleaved(self.prose, self.names) if _has_words("".join(self.prose)) else ""

    def has_every_name(self, text: str) -> bool:
        return not self.names or sorted(self.name_pattern.findall(text)) == sorted(self.names)

    def restored(self, text: str, verbatim: list[str]) -> str:
        parts = dict(zip(self.names, verbatim, strict=True))
        return self.name_pattern.sub(lambda name: parts[name[0]], text) if parts else text


def _rewrite_inline(texts: list[str], lines: list[int], rewrite: Rewrite) -> list[str]:
    """A text is rewritten whole. If that loses a verbatim part, the prose between them is, piece by piece."""
    if not texts:
        return []
    inlines = list(map(_Inline, texts))
    named = [each.with_names() for each in inlines]
    wholes = _rewrite_words(named, lines, rewrite)
    is_whole = [
        bool(asked) and each.has_every_name(text)
        for each, asked, text in zip(inlines, named, wholes, strict=True)
    ]
    pieces = [[] if whole else each.prose for each, whole in zip(inlines, is_whole, strict=True)]
    pieces = _in_groups(pieces, lines, rewrite, _rewrite_words)
    links = [[match["words"] for match in each.verbatim if match["words"]] for each in inlines]
    links = _in_groups(links, lines, rewrite, _rewrite_inline)

    found = []
    for inline, whole, own_pieces, own_links in zip(inlines, wholes, pieces, map(iter, links), strict=True):
        verbatim = [
            _with_words(match, next(own_links)) if match["words"] else match[0] for match in inline.verbatim
        ]
        text = _interleaved(own_pieces, verbatim) if own_pieces else inline.restored(whole, verbatim)
        found.append(inline.mark + text + inline.mark)
    return found


def _with_words(link: re.Match[str], words: str) -> str:
    """In `[words][]`, the old words name the address."""
    return f"[{words}][{link['words']}]" if link["address"] == "[]" else f"[{words}]{link['address']}"


def _rewrite_words(texts: list[str], lines: list[int], rewrite: Rewrite) -> list[str]:
    """A text with no letters stays as it is, and so does the white space round any text."""
    asked = [i for i, text in enumerate(texts) if _has_words(text)]
    found = list(texts)
    for i, new in zip(
        asked, rewrite([texts[i].strip() for i in asked], [lines[i] for i in asked]), strict=True
    ):
        found[i] = texts[i].replace(texts[i].strip(), " ".join(new.split()) or texts[i].strip(), 1)
    return found


def _in_groups(
    groups: list[list[str]],
    lines: list[int],
    rewrite: Rewrite,
    apply: Callable[[list[str], list[int], Rewrite], list[str]],
) -> list[list[str]]:
    """`apply` to the texts of all the groups at once. Each group has one line."""
    own_lines = [line for group, line in zip(groups, lines, strict=True) for _ in group]
    found = apply(list(chain.from_iterable(groups)), own_lines, rewrite)
    return [
        found[end - len(group) : end] for group, end in zip(groups, accumulate(map(len, groups)), strict=True)
    ]


def _interleaved(outer: Sequence[str], inner: Sequence[str]) -> str:
    return "".join(chain.from_iterable(zip(outer, [*inner, ""], strict=True)))


def _has_words(text: str) -> bool:
    return any(map(str.isalpha, text))
