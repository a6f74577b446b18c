"""Cutting a recording into the windows that a model reads: at pauses, and without its stretches of no speech.

Speech rises and falls several times a second. Silence, hiss and hum do not, however loud they are.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from numbaformer.data.sound import Samples
from numbaformer.data.spectrogram import FRAMES_PER_SECOND, HOP, QUIETEST, Spectrogram, mel_power

_GROUPS = 8  # of neighbouring bands, each of whose levels is followed by itself
_EDGE = 2  # frames that reach past either end, where even a hum would seem to click
_SMOOTHING = 9  # frames
_RISE = 7.0  # decibels. Steady noise wavers by less, and speech in noise as loud as itself by more
_DEPTH = 70.0  # decibels below the loudest, under which all is equally quiet
_STEP, _REACH = 4, 25  # a rise is sought at every fourth frame, over so many of those on either side
_PAUSE = 29  # frames. The quietest stretch of this length is where a window ends
_LONGEST_GAP, _MARGIN = 200, 50  # frames. A longer gap at either end of a window is cut down to the margin


class Window(NamedTuple):
    """Its times are in seconds from the start of the recording."""

    power: Spectrogram
    speech: Samples  # those from about `speech_start` to `speech_end`
    start: float
    end: float
    speech_start: float
    speech_end: float


def speech_windows(
    blocks: Iterable[Samples], bands: int, frames: int, skip_silence: bool = True
) -> Iterator[Window]:
    """Each has at most so many frames. A short clip is one, unchanged but for a long gap at either end."""
    stream, size = iter(blocks), frames * HOP
    held = np.zeros(0, np.float32)
    done = 0  # frames before those that are held
    while len(held := _filled(held, stream, size + 1)):
        is_last, length = len(held) <= size, min(frames, -(-len(held) // HOP))
        power = mel_power(held[:size], bands, frames)
        levels = _levels(power[:length])
        voiced = _voiced_frames(levels) if skip_silence else np.arange(length)

        cut = length if is_last else _quietest_frame(levels, 2 * length // 3)
        if len(voiced) and voiced[0] > min(_LONGEST_GAP, cut):
            cut = max(1, int(voiced[0]) - _MARGIN)  # the next window starts just before the speech
        elif len(voiced):
            first, last = int(voiced[0]), int(voiced[voiced <= cut][-1])
            end = last + _MARGIN if cut - last > _LONGEST_GAP else cut
            last = min(end, last + _SMOOTHING)
            times = [(done + frame) / FRAMES_PER_SECOND for frame in (0, end, first, last)]
            speech = held[max(0, first - _SMOOTHING) * HOP : last * HOP]
            yield Window(power if end == length else power[:end], speech, *times)
        held, done = held[cut * HOP :], done + cut


def _filled(held: Samples, stream: Iterator[Samples], size: int) -> Samples:
    """With further blocks, until it has this size or the stream ends."""
    blocks, count = [held], len(held)
    while count < size and (block := next(stream, None)) is not None:
        blocks.append(block)
        count += len(block)
    return np.concatenate(blocks)


def _levels(power: Spectrogram) -> NDArray[np.float32]:
    """`[frames, _GROUPS]`, in decibels."""
    if len(power) > 2 * _EDGE:
        power = np.pad(power[_EDGE:-_EDGE], ((_EDGE, _EDGE), (0, 0)), "edge")
    decibels = 10 * np.log10(np.maximum(power, np.float32(QUIETEST)))
    decibels = np.maximum(decibels, decibels.max() - _DEPTH)
    return np.stack([group.mean(1) for group in np.array_split(decibels, _GROUPS, 1)], 1)


def _smoothed(levels: NDArray[np.float32], span: int) -> NDArray[np.float32]:
    """The mean over an odd number of frames."""
    padded = np.pad(levels, ((span // 2, span // 2), (0, 0)), "symmetric")
    return np.asarray(sum(padded[i : i + len(levels)] for i in range(span)) / span)


def _voiced_frames(levels: NDArray[np.float32]) -> NDArray[np.int64]:
    """Those at which some group stands well above a dip in the second before, and one in the second after."""
    steps = _smoothed(levels, _SMOOTHING)[::_STEP]
    padded = np.pad(steps, ((_REACH, _REACH), (0, 0)), "minimum")
    dips = sliding_window_view(padded, _REACH + 1, axis=0).min(2)
    rises = steps - np.maximum(dips[:-_REACH], dips[_REACH:])
    return _STEP * np.flatnonzero(rises.max(1) > _RISE)


def _quietest_frame(levels: NDArray[np.float32], earliest: int) -> int:
    """Of several that are as quiet, the last."""
    loudness = _smoothed(levels, _PAUSE).mean(1)[earliest:]
    return max(1, len(levels) - 1 - int(loudness[::-1].argmin()))
