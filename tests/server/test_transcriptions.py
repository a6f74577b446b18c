"""OpenAI's client against a real server of a tiny Whisper."""

import openai
import pytest

import numbaformer as nf
from numbaformer.text.subtitles import subrip
from tests.pretrained.whisper import make_whisper, syllables, write_sound
from tests.server.conftest import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    make_whisper(folder := tmp_path_factory.mktemp("whisper"))
    with serving(folder) as server:
        server.pipe, server.file = nf.load(folder), write_sound(folder / "talk.flac", syllables(3))
        yield server


def test_each_format_holds_what_predict_gives(server):
    def ask(**options):
        return server.client.audio.transcriptions.create(model="whisper-1", file=server.file, **options)

    [expected] = server.pipe.predict_details([server.file], language="zh")
    assert ask(language="zh", temperature=0).text == expected["prediction"] != ""
    assert ask(language="zh", response_format="text") == expected["prediction"] + "\n"
    assert ask(language="zh", response_format="srt") == subrip(expected["segments"])
    assert ask(response_format="vtt").startswith("WEBVTT")
    verbose = ask(language="zh", response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration) == ("chinese", 3)
    assert [each.end for each in verbose.segments] == [each["end"] for each in expected["segments"]]
    assert ask(prompt="2024").text == server.pipe.predict([server.file], prompt="2024")[0] != ask().text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_translates(server):
    found = server.client.audio.translations.create(model="whisper-1", file=server.file)
    assert found.text == server.pipe.predict([server.file], to_english=True)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file": ("bad.mp3", b"no sound")}, "bad.mp3.* is damaged"),
        ({"language": "klingon"}, "language must be one of"),
        ({"prompt": "a b c " * 20}, "there is room for 19"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities.* is not supported"),
        ({"response_format": "diarized_json"}, "response_format"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.client.audio.transcriptions.create(**{"model": "whisper-1", "file": server.file, **options})
