"""A picture as a sequence: each square patch of pixels is one row (Dosovitskiy and others, 2021)."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHANNELS = 3  # red, green and blue


class Patching(NamedTuple):
    """The first row is a blank place for the class token. The patches follow in reading order.

    A row holds its patch's pixels in reading order too, each with its three channels.
    Any strip at the right or the bottom that is thinner than a patch is not read.
    """

    height: int
    width: int
    size: int  # of a patch's side

    @property
    def grid(self) -> tuple[int, int]:
        """How many patches there are down and across."""
        return self.height // self.size, self.width // self.size

    @property
    def length(self) -> int:
        down, across = self.grid
        return 1 + down * across

    @property
    def features(self) -> int:
        return self.size * self.size * CHANNELS

    def cut(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """`[height, width, 3]` to `[length, features]`."""
        (down, across), size = self.grid, self.size
        squares = pixels[: down * size, : across * size].reshape(down, size, across, -1).swapaxes(1, 2)
        rows = np.zeros((self.length, self.features), np.float32)
        rows[1:] = squares.reshape(down * across, -1)
        return rows

    def join(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """The way back."""
        (down, across), size = self.grid, self.size
        squares = rows[1:].reshape(down, across, size, -1).swapaxes(1, 2)
        pixels = np.zeros((self.height, self.width, CHANNELS), np.float32)
        pixels[: down * size, : across * size] = squares.reshape(down * size, -1, CHANNELS)
        return pixels
