"""A text or a pair that is too long for an encoder, as windows that overlap."""

from collections.abc import Sequence

from numbaformer.inference.truncation import TextReader, room, with_special_tokens

MOST_CHARACTERS = 1_000_000  # of a text that is read whole
_SHORTEST_PASSAGE = 128  # tokens

# The same windows, as the program in an export's README makes them.
CLIENT_WINDOWS = """\
def parts(ids, size, count):
    length = size // 4 + math.ceil((len(ids) - size // 4) / count) if len(ids) > size else len(ids)
    starts = [i * (len(ids) - length) // max(1, count - 1) for i in range(count)]
    return [ids[start : start + length] for start in starts]


def windows(texts, sizes, passage):  # a long text is read in parts that overlap by a quarter
    if sum(map(len, texts)) > sum(sizes):
        sizes = [min(size, passage) for size in sizes]
    long = [(len(ids), size) for ids, size in zip(texts, sizes) if len(ids) > size]
    count = max([math.ceil((n - size // 4) / (size - size // 4)) for n, size in long], default=1)
    return zip(*(parts(ids, size, count) for ids, size in zip(texts, sizes)))


"""


def short_passage(task: TextReader) -> int:
    """For windows of which the best one decides. A sentence gets lost in a full window of other text."""
    return max(_SHORTEST_PASSAGE, task.max_length // 4)


def windows_of(task: TextReader, texts: Sequence[list[int]], prompt: int, passage: int) -> list[list[int]]:
    """Sequences that together hold every id of one text or two. Their number is linear in the length.

    The first text starts with `prompt` ids, which every window repeats. A window holds up to `passage` ids
    of the longer text, or as many as the shorter text has.
    """
    size = room(task, len(texts))
    if sum(map(len, texts)) <= size:
        return [with_special_tokens(task, texts)]
    repeated = texts[0][: min(prompt, size // 3)]
    texts = [texts[0][len(repeated) :], *texts[1:]]
    lengths = [len(ids) for ids in texts]
    most = max(passage, min(lengths)) if len(texts) == 2 else passage
    sizes = [min(most, each) for each in _share(size - len(repeated), lengths)]
    count = max(_count(len(ids), size) for ids, size in zip(texts, sizes, strict=True))
    parts = [_parts(ids, size, count) for ids, size in zip(texts, sizes, strict=True)]
    parts[0] = [repeated + ids for ids in parts[0]]
    return [with_special_tokens(task, window) for window in zip(*parts, strict=True)]


def _share(size: int, lengths: list[int]) -> list[int]:
    """Each text's room in a window. A pair's shorter text stays whole if it leaves the other a quarter."""
    if len(lengths) == 1:
        return [size]
    shorter = min(lengths) if min(lengths) <= size * 3 // 4 else size // 2
    return [shorter, size - shorter] if lengths[0] <= lengths[1] else [size - shorter, shorter]


def _count(length: int, size: int) -> int:
    """Of the windows that a text needs, if neighbours share a quarter of their room."""
    if length <= size:
        return 1
    overlap = size // 4
    return -(-(length - overlap) // (size - overlap))


def _parts(ids: list[int], size: int, count: int) -> list[list[int]]:
    """Evenly spaced and of one length, so that each has the same say."""
    if len(ids) <= size:
        return [ids] * count
    overlap = size // 4
    length = overlap + -(-(len(ids) - overlap) // count)
    starts = (i * (len(ids) - length) // (count - 1) for i in range(count))
    return [ids[start : start + length] for start in starts]
