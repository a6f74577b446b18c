"""The log-mel spectrogram that Whisper reads: 25 ms frames, a hundred a second, in bands on the mel scale."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from numbaformer.data.sound import RATE, Samples

Spectrogram = NDArray[np.float32]  # [frames, bands]

FRAME, HOP = 400, 160  # samples
FRAMES_PER_SECOND = RATE // HOP
QUIETEST = 1e-10  # power

_HANN = np.hanning(FRAME + 1)[:-1].astype(np.float32)
_RANGE = 8  # powers of ten below the loudest value, under which all is equally quiet
_FRAMES_AT_ONCE = 256  # they stay in L2


def mel_power(samples: Samples, bands: int, most_frames: int) -> Spectrogram:
    """Of the samples, followed by silence up to `most_frames`. Frames that hold only that are left out."""
    length = min(most_frames, (len(samples) + FRAME) // HOP + 1) * HOP
    padded = np.pad(np.pad(samples, (0, length - len(samples))), FRAME // 2, "reflect")
    frames = sliding_window_view(padded, FRAME)[::HOP][:-1]
    power = np.empty((FRAME // 2 + 1, len(frames)), np.float32)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        part = slice(first, first + _FRAMES_AT_ONCE)
        spectrum = np.fft.rfft(frames[part] * _HANN)
        power[:, part] = (spectrum.real**2 + spectrum.imag**2).T
    # A band has few frequencies. A matrix product would also wake BLAS's threads, to contend with ours.
    sums = [
        np.einsum("f,ft->t", weights, power[low : low + len(weights)]) for low, weights in _filters(bands)
    ]
    return np.stack(sums, 1)


def log_mel(power: Spectrogram, frames: int) -> Spectrogram:
    """What the model reads: so many frames, with silence after those that are given, at about -1 to 1."""
    levels = np.log10(np.maximum(power, np.float32(QUIETEST)))
    floor = max(float(levels.max()) - _RANGE, np.log10(QUIETEST))
    whole = np.full((frames, power.shape[1]), floor, np.float32)
    np.maximum(levels, np.float32(floor), out=whole[: len(levels)])
    return np.asarray((whole + 4) / 4, np.float32)


@cache
def _filters(bands: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Triangles of equal area, each as its first frequency bin and its weights."""
    # Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(FRAME, 1 / RATE)
    filters = []
    for low, peak, high in sliding_window_view(edges, 3):
        weights = np.interp(frequencies, [low, peak, high], [0, 2 / (high - low), 0])
        first, end = np.searchsorted(frequencies, [low, high])
        filters.append((int(first), weights[first:end].astype(np.float32)))
    return filters
