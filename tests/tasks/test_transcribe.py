"""`transcribe` as a user meets it, on a tiny Whisper that learns three tones' names."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import transformers

import numbaformer as nf
from numbaformer.export import to_onnx
from numbaformer.inference.speech import Speaker, Utterance
from numbaformer.text.subtitles import subrip, webvtt
from numbaformer.training.error_rates import error_rates
from tests.pretrained.checkpoints import assert_close
from tests.pretrained.whisper import (
    RATE,
    WORDS,
    make_whisper,
    our_logits,
    syllables,
    their_logits,
    write_clips,
    write_sound,
)

QUIET = {"progress": False, "precision": "float32"}
PAUSE = np.zeros(3 * RATE, np.float32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("speech")
    make_whisper(root / "base", seconds=4)
    write_clips(root / "clips", each=12)
    return root


@pytest.fixture(scope="module")
def tuned(root):
    options = {"from_": root / "base", "language": "en", "lr": 1e-2, "epochs": 12, **QUIET}
    nf.train("transcribe", root / "clips", out=root / "tuned", **options)
    return nf.load(root / "tuned")


def said(*words):
    return np.concatenate([part for word in words for part in (syllables(0.5, WORDS[word]), PAUSE)])


def test_it_learns_from_a_folder_in_a_window_that_fits_the_clips(tuned, tmp_path):
    assert tuned.task.seconds == 2
    assert tuned.evaluate(write_clips(tmp_path, each=2, seed=1)) == {"wer": 0, "cer": 0}


def test_a_long_recording_has_each_word_once_at_its_time_and_none_in_its_silence(tuned):
    words = [*WORDS, *WORDS][::-1]
    [result, silent] = tuned.predict_details([said(*words), np.tile(PAUSE, 5)])
    assert [each["text"] for each in result["segments"]] == words
    assert [each["start"] for each in result["segments"]] == pytest.approx(3.5 * np.arange(6), abs=0.15)
    assert (result["prediction"], result["language"]) == (" ".join(words), "en")
    assert (silent["prediction"], silent["segments"]) == ("", [])


def test_timestamps_change_no_word_and_a_batch_changes_no_result(root):
    pipe, sounds = nf.load(root / "base"), [syllables(9, 300), syllables(1, 700)]
    options = {"max_new_tokens": 9, "skip_silence": False}
    found = pipe.predict_details(sounds, **options)
    assert [each["prediction"] for each in found] == [pipe.predict([each], **options)[0] for each in sounds]
    times = [each[side] for each in found[0]["segments"] for side in ("start", "end")]
    assert times == sorted(times)
    assert 6 < times[-1] <= 9
    assert found[0]["notices"][0]["code"] == "length"


def test_a_text_that_loops_is_written_again_or_cut_short(tmp_path):
    model = make_whisper(tmp_path, max_target_positions=120)
    model.generation_config.suppress_tokens = [
        token for token in range(model.config.vocab_size) if token != 64
    ]
    model.save_pretrained(tmp_path)
    [result] = nf.load(tmp_path).predict_details([syllables(1)], skip_silence=False)
    assert result["prediction"] == "a"
    assert "fell into a loop" in result["notices"][0]["message"]


@pytest.mark.parametrize(
    ("no_speech", "log_prob", "pitched_seconds", "is_invented"),
    [
        (0.7, -4, 0.3, False),
        (0.7, -4, 0, True),
        (0.7, -4, 12, True),
        (0.7, -1, 0, False),
        (0.1, -9, 0, False),
    ],
)
def test_a_doubtful_text_is_kept_only_if_a_voice_fits_it(no_speech, log_prob, pitched_seconds, is_invented):
    utterance = Utterance(None, Speaker("en"), 0, no_speech=no_speech, tokens=[1, 2], log_prob=log_prob)
    assert utterance.is_invented(lambda: pitched_seconds) == is_invented


def test_the_command_writes_subtitles_and_goes_on_past_a_bad_file(tuned, root, command):
    write_sound("talk.flac", said("lo", "hi"))
    Path("bad.mp3").write_bytes(b"no sound")
    for suffix in ("srt", "vtt", "txt", "json"):
        assert command("predict", root / "tuned", "talk.flac", "--out", f"talk.{suffix}").status == 0
    cue = r"\d\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n(\w+)\n\n"
    assert re.fullmatch(2 * cue, Path("talk.srt").read_text()).groups() == ("lo", "hi")
    assert Path("talk.vtt").read_text().startswith("WEBVTT\n\n00:00:00.")
    assert Path("talk.txt").read_text() == "lo hi\n"
    assert json.loads(Path("talk.json").read_text())["duration"] == 7

    done = command("predict", root / "tuned", "bad.mp3", "talk.flac")
    assert (done.status, done.output) == (0, "\nlo hi\n")
    assert "bad.mp3 is damaged" in done.errors
    assert "not 'klingon'" in command("predict", root / "tuned", "talk.flac", "--language", "klingon").errors
    scores = command("evaluate --json --language en", root / "tuned", root / "clips").output
    assert json.loads(scores) == {"wer": 0, "cer": 0}


def test_a_text_cannot_break_out_of_its_cue():
    segments = [{"start": 3599.9996, "end": 3601.5, "text": "<b>好\n\n1 --> 2"}]
    assert subrip(segments) == "1\n01:00:00,000 --> 01:00:01,500\n<b>好 1 -> 2\n\n"
    assert webvtt(segments).endswith("\n&lt;b&gt;好 1 -&gt; 2\n\n")


def test_the_error_rates_count_edits_and_each_chinese_character_is_a_word():
    found = error_rates(["The cat's here.", "今天 天气好。"], ["the CAT'S not hear", "今天气很好"])
    assert found == {"wer": pytest.approx(100 * (2 + 2) / 8), "cer": pytest.approx(100 * (5 + 2) / 17)}


def test_clips_that_cannot_be_used_are_named_and_left_out(root, tmp_path, caplog):
    write_sound(tmp_path / "long.wav", syllables(5))
    (tmp_path / "bad.wav").write_bytes(b"no sound")
    rows = [(path, "lo") for path in sorted(root.glob("clips/lo*"))] + [("long.wav", "a"), ("bad.wav", "b")]
    with (tmp_path / "clips.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("audio", "sentence"), *rows])
    options = {"from_": root / "base", "valid": root / "clips", "steps": 1, **QUIET}
    pipe = nf.train("transcribe", tmp_path / "clips.csv", out=tmp_path / "run", **options)
    assert "bad.wav is damaged" in caplog.text
    assert "longer than 4 seconds" in caplog.text
    assert pipe.task.seconds == 4


def test_a_column_of_languages_is_never_taken_for_the_texts(tuned):
    rows = [{"audio": syllables(0.5, WORDS["lo"]), "language": "en"}] * 2
    assert tuned.evaluate([row | {"text": "lo"} for row in rows])["wer"] == 0
    with pytest.raises(nf.InputError, match="a column of languages, but none of texts"):
        tuned.evaluate(rows)


def test_a_run_resumes_bit_for_bit(root, tmp_path):
    def last_losses(name, **more):
        options = {"from_": root / "base", "lr": 1e-3, "warmup": 9, "steps": 4, **QUIET, **more}
        nf.train("transcribe", root / "clips", out=tmp_path / name, **options)
        lines = (tmp_path / name / "history.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines[-2:]]

    last_losses("broken", steps=2)
    assert last_losses("broken", resume=True) == last_losses("whole")


def test_a_model_of_text_cannot_start_it_and_it_starts_no_translator(root, tmp_path):
    with pytest.raises(nf.InputError, match="so it needs --from"):
        nf.train("transcribe", root / "clips", out=tmp_path / "a")
    with pytest.raises(nf.InputError, match="is a model to transcribe, but translate needs"):
        nf.train("translate", [("a", "b")] * 9, out=tmp_path / "b", from_=root / "base")


def test_peft_reads_an_adapter(root, tmp_path):
    options = {"from_": root / "base", "lora": 2, "lr": 1e-2, "steps": 3, "window_seconds": 4, **QUIET}
    nf.train("transcribe", root / "clips", out=tmp_path / "run", **options)
    pipe, samples = nf.load(tmp_path / "run"), syllables(1)
    base = transformers.WhisperForConditionalGeneration.from_pretrained(root / "base")
    target = [*pipe.task.tokens.opening("en"), 5]
    before = their_logits(root / "base", base, samples, target)
    after = their_logits(
        root / "base", peft.PeftModel.from_pretrained(base, tmp_path / "run"), samples, target
    )
    assert abs(after - before).max() > 0.01
    assert_close(our_logits(pipe, samples, target), after)


def test_transformers_and_we_read_what_is_written_back(tuned, tmp_path):
    tuned.to_transformers(tmp_path / "out")
    theirs = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "out"))
    sounds = [syllables(0.5, pitch) for pitch in WORDS.values()]
    assert [theirs(each)["text"] for each in sounds] == list(WORDS)
    assert nf.load(tmp_path / "out").predict([said("hi", "lo")]) == ["hi lo"]


def test_an_export_and_its_readme_go_from_a_file_to_the_text(tuned, tmp_path):
    folder = tmp_path / "out"
    assert to_onnx(tuned, folder).error < 1e-4
    assert nf.load(folder).predict([said("hi", "lo")], beams=2) == ["hi lo"]
    write_sound(folder / "sample.wav", syllables(0.5, WORDS["mid"], rate=44_100), 44_100)
    [program] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.DOTALL)
    assert "import numbaformer" not in program
    assert subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True) == "mid\n"


def test_it_can_be_quantised_and_exported_in_int8(tuned, root, tmp_path):
    to_onnx(tuned, tmp_path / "graphs", int8=True)
    for pipe in (nf.quantize(root / "tuned", tmp_path / "small"), nf.load(tmp_path / "graphs")):
        assert pipe.predict([said(*WORDS)]) == [" ".join(WORDS)]


def test_whisper_learns_the_digits_for_an_unheard_speaker(real, tmp_path):
    options = {"from_": "openai/whisper-tiny", "progress": False}
    pipe = nf.train("transcribe", real / "spoken_digits/train", out=tmp_path / "run", **options)
    assert pipe.evaluate(real / "spoken_digits/valid")["wer"] <= 15
