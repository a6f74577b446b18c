"""From a picture to a model's rows: resize, crop, scale the channels, and cut into patches."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.media import FileError
from numbaformer.data.patches import Patching
from numbaformer.data.pictures import MOST_PIXELS, decode
from numbaformer.machine import allowed_cores

Pixels = NDArray[np.uint8]  # [height, width, 3]

_MOST_THREADS = 8
_AHEAD = 32  # pictures that are decoded while the model reads those before them
_LEAST_SIDE = 0.8  # the share of each side that augmentation keeps


@dataclass(frozen=True)
class Preprocessor:
    patching: Patching  # whose height and width are cropped from the middle of the resized picture
    size: int | tuple[int, int]  # to resize to: the shorter side, or the height and the width
    resample: int  # Pillow's number for the filter
    scale: tuple[float, ...]  # for each channel, the model reads scale · pixel + offset
    offset: tuple[float, ...]

    def read(self, source: Any, name: str) -> "Patches":
        image = decode(source, name)
        height, width = self._resized(image.height, image.width)
        if height * width > MOST_PIXELS:
            raise FileError(f"{name} is too long and thin: {image.width:,} by {image.height:,} pixels")
        top, left = (height - self.patching.height) // 2, (width - self.patching.width) // 2
        middle = left, top, left + self.patching.width, top + self.patching.height
        return Patches(np.asarray(image.resize((width, height), self.resample).crop(middle)), self)

    def read_all(self, named: Iterable[tuple[Any, str]]) -> Iterator["Patches | FileError"]:
        """Each source in order, or why it cannot be read. Other threads decode them, a few ahead."""
        pool = ThreadPoolExecutor(min(_MOST_THREADS, allowed_cores() or os.cpu_count() or 1))
        waiting = deque[Future[Patches | FileError]]()
        try:
            for source, name in named:
                waiting.append(pool.submit(self._read_or_fail, source, name))
                if len(waiting) > _AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def rows(self, pixels: Pixels) -> NDArray[np.float32]:
        rows, (scale, offset) = self.patching.cut(pixels), self._for_each_feature
        rows[1:] *= scale
        rows[1:] += offset
        return rows

    @cached_property
    def _for_each_feature(self) -> NDArray[np.float32]:
        return np.tile(np.array([self.scale, self.offset], np.float32), self.patching.size**2)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        shorter = min(height, width)
        return self.size * height // shorter, self.size * width // shorter

    def _read_or_fail(self, source: Any, name: str) -> "Patches | FileError":
        try:
            return self.read(source, name)
        except FileError as error:
            return FileError(str(error))  # without its traceback, which holds the picture


class Patches:
    """One picture as a model's sequence. It is a `[length, features]` array only once NumPy asks for that.

    With a `seed`, those rows show a random part of it. Two are equal if their whole pictures are.
    """

    ndim = 2

    def __init__(self, pixels: Pixels, preprocessor: Preprocessor, seed: list[int] | None = None) -> None:
        self._pixels, self.preprocessor, self.seed = pixels, preprocessor, seed

    def __len__(self) -> int:
        return self.preprocessor.patching.length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        pixels = self.pixels if self.seed is None else _random_part(self.pixels, self.seed)
        return np.asarray(self.preprocessor.rows(pixels), dtype)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patches) and self.fingerprint == other.fingerprint

    @property
    def pixels(self) -> Pixels:
        return cache.unmapped(self._pixels)

    def augmented(self, seed: list[int]) -> "Patches":
        return Patches(self._pixels, self.preprocessor, seed)

    @cached_property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.pixels.tobytes()).digest()


def _random_part(pixels: Pixels, seed: list[int]) -> Pixels:
    """Enlarged to the size of the whole. It is never mirrored or tinted, which could change its label."""
    from PIL import Image

    rng, (height, width, _) = np.random.default_rng(seed), pixels.shape
    across, down = rng.uniform(_LEAST_SIDE, 1, 2) * (width, height)
    left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
    part = left, top, left + across, top + down
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, part))
