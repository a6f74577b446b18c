"""How much of a sound has a pitch like a voice's. Vowels have one, and clicks, thumps and gusts have none."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from numbaformer.data.sound import RATE, Samples

_FRAME, _HOP = 800, 320  # samples. A frame holds three periods of a deep voice
_SHORTEST_PERIOD, _LONGEST_PERIOD = RATE // 400, RATE // 65
_LOWEST, _HIGHEST = 120, 1500  # hertz, between which a vowel stands out best from noise
_LIKENESS = 0.5  # between a frame and itself one period on, above which it has a pitch
_BY_CHANCE = 0.02  # the share of a long noise's frames that may seem to have one


def pitched_seconds(samples: Samples) -> float:
    frames = sliding_window_view(np.pad(samples, _FRAME // 2), _FRAME)[::_HOP]
    frequencies = np.fft.rfftfreq(2 * _FRAME, 1 / RATE)
    power = abs(np.fft.rfft(frames * np.hanning(_FRAME), 2 * _FRAME)) ** 2
    autocorrelation = np.fft.irfft(power * ((frequencies > _LOWEST) & (frequencies < _HIGHEST)))
    peaks = autocorrelation[:, _SHORTEST_PERIOD:_LONGEST_PERIOD].max(1)
    is_pitched = peaks > _LIKENESS * autocorrelation[:, 0]
    is_held = is_pitched[:-2] & is_pitched[1:-1] & is_pitched[2:]  # noise may pass for a frame or two
    count = int(is_held.sum())
    return count * _HOP / RATE if count > _BY_CHANCE * len(frames) else 0.0
