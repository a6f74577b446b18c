"""The README of a speech recogniser's export, whose program goes from a file to its text."""

from typing import Any

import numpy as np

from numbaformer.data.sound import Recording, pyav
from numbaformer.data.spectrogram import log_mel, mel_power
from numbaformer.tasks.base import Program

SAMPLE = "sample.wav"

_TOLERANCE = 1e-3
_FILES = f"""\
| `encoder_model.onnx` | From float32 `input_features`, `[batch, bands, frames]`, to `last_hidden_state` |
| `decoder_model_merged.onnx` | From `input_ids`, `encoder_hidden_states` and the KV cache, to `logits` |
| `preprocessor_config.json`, `generation_config.json` | The spectrogram's settings, and the special tokens |
| `tokenizer.json`, `tokenizer_config.json` | From ids to text |
| `config.json` | The shape and the task's settings |
| `{SAMPLE}` | A second of a tone, with no words in it. Put your own file in its place |
"""
_PREDICT = '''\
encoder = InferenceSession(folder / "encoder_model.onnx")
decoder = InferenceSession(folder / "decoder_model_merged.onnx")
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
settings = config["task_config"]
special, window = settings["special"], 16000 * settings["seconds"]


def read(path):
    """The mean of the channels, at 16 kHz."""
    with av.open(str(path)) as file:
        resampler = av.AudioResampler("fltp", rate=16000)
        frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray().mean(0) for frame in frames])


def spectrogram(samples):
    """Log-mel, as [frames, bands], of the samples and the silence that fills their window."""
    padded = np.pad(np.pad(samples, (0, window - len(samples))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[:-1:160]
    power = abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, settings["bands"] + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    filters = [
        np.interp(40 * np.arange(201), [low, peak, high], [0, 2 / (high - low), 0])
        for low, peak, high in zip(edges, edges[1:], edges[2:])
    ]
    levels = np.log10(np.maximum(power @ np.transpose(filters), 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)


def transcribe(samples, language):
    [memory] = encoder.run(None, {"input_features": spectrogram(samples).T[None]})
    inputs = {"encoder_hidden_states": memory, "use_cache_branch": np.array([False])}
    pasts = [each for each in decoder.get_inputs() if each.name.startswith("past_key_values")]
    inputs |= {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts}
    outputs = ["logits", *(each.name.replace("past_key_values", "present") for each in pasts)]

    def after(ids):
        logits, *present = decoder.run(outputs, inputs | {"input_ids": np.array([ids], np.int64)})
        inputs.update(zip([each.name for each in pasts], present), use_cache_branch=np.array([True]))
        return logits[0, -1]

    logits, languages, opening = after([special["start"]]), special["languages"], []
    if languages:
        language = language or max(languages, key=lambda code: logits[languages[code]])
        opening = [languages[language], special["tasks"][0]]  # the second task translates into English
    logits, ids = after([*opening, special["no_timestamps"]]), []
    logits[special["suppressed_first"]] = -np.inf
    while len(ids) < settings["max_length"] - len(opening) - 2:
        logits[special["suppressed"]] = -np.inf
        if (token := int(logits[: special["end"] + 1].argmax())) == special["end"]:
            break
        ids.append(token)
        logits = after([token])
    return tokenizer.decode(ids)


def predict(path, language=settings["language"]):
    """Unlike numbaformer, it cuts a long recording at fixed times, and does not skip silence."""
    samples = read(path)
    texts = [transcribe(samples[i : i + window], language) for i in range(0, len(samples), window)]
    return "".join(texts).strip()'''


def listening_program(bands: int, frames: int) -> Program:
    pyav()  # which the check needs, so say how to install it

    def check(program: dict[str, Any]) -> None:
        """The graphs have been compared with the model already, so this compares what they are fed."""
        path = program["folder"] / SAMPLE
        samples = np.concatenate(list(Recording(str(path), "").blocks()))
        expected = log_mel(mel_power(samples, bands, frames), frames)
        if not np.allclose(program["spectrogram"](program["read"](path)), expected, atol=_TOLERANCE):
            raise ValueError("its spectrogram is not the model's")
        program["predict"](path)

    return Program(
        _PREDICT, packages=["av"], libraries=["import av"], files=_FILES, example=SAMPLE, check=check
    )
