"""Recordings to train on. They are kept as samples, and each epoch hears them a little differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbaformer.data.packed import Lazy, Packed
from numbaformer.data.sound import FULL_SCALE, Samples
from numbaformer.data.spectrogram import HOP, Spectrogram, log_mel, mel_power
from numbaformer.training.examples import Examples

_SPEEDS = 0.88, 1.12  # which change the pitch too, as another speaker would
_DECIBELS = -12.0, 6.0


@dataclass(frozen=True)
class Spectrograms:
    """Of stored clips, each of which fits in so many frames."""

    clips: Packed
    bands: int
    frames: int

    def samples(self, index: int) -> Samples:
        return np.asarray(self.clips[index] / np.float32(FULL_SCALE), np.float32)

    def plain(self, index: int) -> Spectrogram:
        return self._of(self.samples(index))

    def varied(self, index: int, seed: int) -> Spectrogram:
        """At another speed and loudness."""
        rng, samples = np.random.default_rng([seed, index]), self.samples(index)
        length = min(self.frames * HOP, max(1, round(len(samples) / rng.uniform(*_SPEEDS))))
        stretched = np.interp(np.linspace(0, len(samples) - 1, length), np.arange(len(samples)), samples)
        return self._of((stretched * 10 ** (rng.uniform(*_DECIBELS) / 20)).astype(np.float32))

    def _of(self, samples: Samples) -> Spectrogram:
        return log_mel(mel_power(samples, self.bands, self.frames), self.frames)


@dataclass(frozen=True, kw_only=True)
class VariedClips(Examples):
    spectrograms: Spectrograms

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], Sequence[Any] | None]:
        seed = int(generator.integers(1 << 62))
        return Lazy(len(self), lambda index: self.spectrograms.varied(index, seed)), self.targets

    def digest(self) -> str:
        """Of the samples, which are far fewer numbers than the spectrograms."""
        return Examples(self.spectrograms.clips, self.targets, self.predictions, self.tokens).digest()
