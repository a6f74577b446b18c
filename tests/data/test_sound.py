"""From a file as users have it to samples, and from those to the windows that hold speech."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from numbaformer.data import sound
from numbaformer.data.media import FileError
from numbaformer.data.pitch import pitched_seconds
from numbaformer.data.sound import RATE, Recording
from numbaformer.data.speech_windows import speech_windows
from tests.pretrained.whisper import syllables, write_sound

TIMES = np.arange(5 * RATE) / RATE


def read(source):
    recording = Recording(source if isinstance(source, bytes | np.ndarray | dict) else str(source), "it")
    return recording.whole(100), recording


def hiss(seconds, loudness):
    return np.float32(np.random.default_rng(0).normal(0, loudness, seconds * RATE))


def windows(samples, seconds=30):
    return list(speech_windows([np.float32(samples)], 80, 100 * seconds))


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.wav", 8000, {}),
        ("a.flac", 48_000, {}),
        ("录音 1.WAV", 44_100, {}),
        ("a.mkv", 48_000, {"codec": "flac", "video": True}),
    ],
)
def test_any_rate_a_silent_channel_and_a_videos_sound_give_the_mono_copy(tmp_path, name, rate, options):
    loud = 2 * syllables(1, rate=rate)
    samples, recording = read(write_sound(tmp_path / name, np.stack([0 * loud, loud]), rate, **options))
    np.testing.assert_allclose(samples, syllables(1), atol=2e-3)
    assert (recording.damaged_at, recording.missing_seconds) == (None, 0)


def test_an_array_may_be_int16_or_have_its_rate_and_anything_else_is_refused():
    np.testing.assert_allclose(read(np.int16(32767 * syllables(1)))[0], syllables(1), atol=1e-4)
    resampled, _ = read({"array": syllables(1, rate=8000), "sampling_rate": 8000})
    np.testing.assert_allclose(resampled, syllables(1), atol=2e-3)
    for bad, message in [
        (np.zeros((2, 100)), "not one channel"),
        (np.full(100, np.nan), "not numbers"),
        (np.zeros(0), "holds no sound"),
        ({"array": np.zeros(9), "sampling_rate": 0}, "sampling rate"),
    ]:
        with pytest.raises(FileError, match=f"^it .*{message}"):
            read(bad)


def test_an_empty_or_foreign_file_or_a_playlist_is_named(tmp_path):
    write_sound(tmp_path / "own.wav", syllables(1))
    playlist = b"ffconcat version 1.0\nfile own.wav\n"
    for data, message in [(b"", "is empty"), (b"words " * 99, "is damaged"), (playlist, "is damaged")]:
        (tmp_path / "bad.mp3").write_bytes(data)
        with pytest.raises(FileError, match=f"bad.mp3 {message}"):
            read(tmp_path / "bad.mp3")
    with pytest.raises(FileError, match=r"cannot read .*none\.wav"):
        read(tmp_path / "none.wav")


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.flac"])
def test_a_file_that_is_cut_off_gives_what_it_has_and_knows_it(tmp_path, name):
    data = write_sound(tmp_path / name, syllables(4)).read_bytes()
    samples, recording = read(data[: len(data) * 2 // 3])
    assert 1 < len(samples) / RATE < 3
    assert recording.damaged_at or recording.missing_seconds


def test_an_upload_of_many_hours_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sound, "MOST_SECONDS_IN_BYTES", 15)
    recording = Recording(write_sound(tmp_path / "a.flac", np.zeros(20 * RATE)).read_bytes(), "it")
    with pytest.raises(FileError, match="over the limit"):
        next(recording.blocks())


def test_a_long_file_takes_no_more_memory_than_a_short_one(tmp_path):
    def peak(seconds):
        path = write_sound(tmp_path / f"{seconds}.wav", np.tile(syllables(1), seconds))
        tracemalloc.start()
        found = sum(
            each.end - each.start for each in speech_windows(Recording(str(path), "").blocks(), 80, 300)
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found == pytest.approx(seconds)
        return most

    assert peak(200) < 1.3 * peak(20)


@pytest.mark.parametrize("steady", [0 * TIMES, hiss(70, 0.3), 0.5 * np.sin(2 * np.pi * 50 * TIMES)])
def test_silence_hiss_and_hum_have_no_windows(steady):
    assert windows(steady) == []


def test_a_long_gap_is_skipped_and_speech_keeps_its_times():
    samples = hiss(100, 1e-3)
    samples[40 * RATE : 43 * RATE] += syllables(3)
    [window] = windows(samples)
    assert (window.speech_start, window.speech_end) == pytest.approx((40, 43), abs=0.2)
    assert window.end - window.start < 6


def test_windows_meet_and_end_in_pauses():
    phrases = np.tile(np.concatenate([syllables(1.5), hiss(1, 1e-4)[: RATE // 2]]), 10)
    for first, second in pairwise(windows(phrases, seconds=7)):
        assert first.end == second.start
        assert first.end % 2 > 1.5


def test_a_voice_has_a_pitch_even_in_noise_and_gusts_have_none():
    assert pitched_seconds(syllables(5) + hiss(5, 0.1)) > 1
    assert pitched_seconds(hiss(5, 0.3) * np.sin(9 * TIMES) ** 2) == 0
