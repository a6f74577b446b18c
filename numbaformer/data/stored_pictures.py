"""Pictures in a run's cache. Each is decoded once, and lies on the disk at the size that the model reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.patches import CHANNELS
from numbaformer.data.preprocessing import Patches, Preprocessor

_WORDS = 8  # of 32 bits, in a fingerprint


def write_pictures(writer: cache.Writer, name: str, pictures: Sequence[Patches]) -> None:
    for picture in pictures:
        writer.append(name, picture.pixels)
        writer.append(f"{name} fingerprints", np.frombuffer(picture.fingerprint, np.int32))


class StoredPictures(Packed):
    """Their `ids` are their fingerprints, so that a run's digest need not read the pixels."""

    def __init__(self, arrays: cache.Arrays, name: str, preprocessor: Preprocessor) -> None:
        self._patching = patching = preprocessor.patching
        pixels = arrays[name].reshape(-1, patching.height, patching.width, CHANNELS)

        def picture(index: int, _: Any) -> Patches:
            return Patches(pixels[index], preprocessor)

        super().__init__(arrays[f"{name} fingerprints"], _WORDS * np.arange(1, len(pixels) + 1), picture)

    def lengths(self) -> NDArray[np.int64]:
        return np.full(len(self), self._patching.length, np.int64)
