import pytest

import numbaformer as nf
from numbaformer.inference.decoder import Decoder
from numbaformer.text.stops import Stops
from tests.pipeline.untrained import untrained


@pytest.mark.parametrize(
    ("pieces", "stop", "expected"),
    [
        (["one\n", "\ntwo"], "\n\n", ["one"]),
        (["one\n", "two\n"], "\n\n", ["one", "\ntwo", "\n"]),
        (["aa", "ab", "c"], "aab", ["a"]),
        (["你好。再见"], ["再", "。"], ["你好"]),
        (["END"], "END", []),
    ],
)
def test_no_part_of_a_stop_is_ever_given_out(pieces, stop, expected):
    assert list(Stops(stop).cut(pieces)) == expected


@pytest.mark.parametrize("options", [{"repetition_penalty": 9.0}, {"temperature": 1.0}])
def test_a_text_ends_before_its_stop_and_no_further_token_is_computed(options, monkeypatch):
    pipe, prompts, steps = untrained("lm"), ["We", "Why do"], []
    options = {"max_new_tokens": 60, **options}
    whole = pipe.predict(prompts, **options)
    stop = next(
        part for i in range(8, 60) if (part := whole[0][i : i + 3]).isprintable() and "\ufffd" not in part
    )
    expected = [text.partition(stop)[0] for text in whole]
    assert pipe.predict(prompts, stop=[stop], **options) == expected
    assert "".join(pipe.stream(prompts[0], stop=stop, **options)) == expected[0]
    step = Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *arguments: steps.append(1) or step(*arguments))
    pipe.predict(prompts[:1], stop=stop, **options)
    assert 0 < len(steps) < 30


def test_beams_stop_too_and_the_prompts_own_text_stops_nothing():
    pipe, options = untrained("lm"), {"max_new_tokens": 12, "beams": 3, "repetition_penalty": 9.0}
    [whole] = pipe.predict(["We §§"], **options)
    assert pipe.predict(["We §§"], stop="§§", **options) == [whole]
    assert whole[3] not in pipe.predict(["We §§"], stop=whole[3], **options)[0]


@pytest.mark.parametrize("stop", ["", ["a", ""], 5, [None]])
def test_a_stop_that_is_no_text_is_refused(stop):
    with pytest.raises(nf.InputError, match="stop must be a text"):
        untrained("lm").predict(["We"], stop=stop)
