import gzip
import io

import pytest

from numbaformer import InputError
from numbaformer.data import lines
from numbaformer.text.demo_sentences import sentence_pairs

LINES = [f"{i}：{chinese}" if i % 5 else "" for i, (_, chinese) in enumerate(sentence_pairs()[:1999], 1)]


def blocks(data, encoding=None):
    return lines.stream_lines(io.BufferedReader(io.BytesIO(data)), "the input", encoding)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_blocks_that_end_inside_characters_and_line_ends_lose_nothing(encoding, pack, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 4099)
    found = list(blocks(pack("\r\n".join(LINES).encode(encoding))))
    assert len(found) > 5
    assert [line for block in found for line in block] == LINES


def test_a_bad_byte_after_the_first_block_names_its_line(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 4096)
    with pytest.raises(InputError, match=r"line 3001 of the input is not valid utf-8.*give its --encoding"):
        list(blocks("café\n".encode() * 3000 + b"caf\xe9\n"))


def test_a_line_with_no_end_is_refused():
    with pytest.raises(InputError, match="line 2 of the input is over the limit"):
        list(blocks(b"short\n" + b"x" * (lines.LONGEST_LINE + 1)))
