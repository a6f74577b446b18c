"""The notice about compiling stays out of a streamed answer."""

import dataclasses

import pytest

from numbaformer.kernels.announcing import announce
from tests.pipeline.untrained import untrained

# As after a run that only ever read prompts: the cache lacks the kernel for an answer's later tokens.
WITHOUT_DECODING_KERNEL = """
import sys
from numbaformer.cli import main
from numbaformer.kernels.cpu.runtime import jit

read, missed = jit._read, []
jit._read = lambda path: missed.append(path) if "attention.decode" in path.name else read(path)
sys.stderr = sys.stdout  # as on a terminal
try:
    main(sys.argv[1:])
finally:
    assert missed
"""


def test_a_kernel_that_is_compiled_halfway_through_an_answer_does_not_interrupt_it(python, command, tmp_path):
    untrained("lm").save(tmp_path / "model")
    (tmp_path / "prompt.txt").write_text("They work\n")
    words = [
        "predict",
        str(tmp_path / "model"),
        str(tmp_path / "prompt.txt"),
        "--stream",
        "--max-new-tokens=6",
    ]
    answer = command("", *words).output
    assert answer.strip()
    assert "\ufffd" not in answer  # half a character would hold back the first piece
    assert python(WITHOUT_DECODING_KERNEL, arguments=words).stdout.endswith(answer)


@pytest.mark.parametrize("way", ["stream", "chat"])
def test_the_notice_is_held_back_only_while_an_answer_is_unfinished(way, capsys):
    pipe, notice = untrained("lm"), f"compiling, in {way}"
    if way == "chat":
        pipe.task = dataclasses.replace(pipe.task, chat_template="{{ messages[0].content }}")
        pieces = pipe.chat([{"role": "user", "content": "They work"}], stream=True, max_new_tokens=6)
    else:
        pieces = pipe.stream("They work", max_new_tokens=6)
    next(pieces)
    announce(notice)
    assert notice not in capsys.readouterr().err
    pieces.close()
    announce(notice)
    assert notice in capsys.readouterr().err
