"""Rounding a matrix's rows to small integers, in blocks that each have a scale."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCKS = {8: 64, 4: 32}  # weights that share a scale, by their bits
INTEGER_LIMIT = 64  # for `MatMulInteger`: AVX2 adds two products in 16 bits, which 2 · 255 · 64 just fits
_ROWS_AT_ONCE = 1024  # which keeps the temporary arrays small
_TINY = np.finfo(np.float16).smallest_subnormal


class Rounded(NamedTuple):
    levels: NDArray[Any]  # [rows, width]
    scales: NDArray[np.float16]  # [rows, blocks]
    block: int

    def values(self) -> NDArray[np.float32]:
        scales = self.scales.astype(np.float32).repeat(self.block, axis=1)
        return np.asarray(self.levels * scales[:, : self.levels.shape[1]], np.float32)


def rounded(values: NDArray[np.float32], limit: int, block: int | None = None) -> Rounded:
    """To levels of at most `limit`. With no `block`, a whole row shares its scale."""
    rows, width = values.shape
    block = block or width
    count = -(-width // block)
    levels, scales = np.empty((rows, width), np.int8), np.empty((rows, count), np.float16)
    for start in range(0, rows, _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        blocks = np.pad(values[own], ((0, 0), (0, count * block - width))).reshape(-1, count, block)
        found, scales[own] = _few_levels(blocks, limit) if limit < 16 else _symmetric(blocks, limit)
        levels[own] = found.reshape(-1, count * block)[:, :width]
    return Rounded(levels, scales, block)


def _symmetric(blocks: NDArray[np.float32], limit: int) -> tuple[NDArray[Any], NDArray[np.float16]]:
    scales = np.maximum((abs(blocks).max(2) / limit).astype(np.float16), _TINY)
    return np.rint(blocks / scales[..., None].astype(np.float32)).clip(-limit, limit), scales


def _few_levels(blocks: NDArray[np.float32], limit: int) -> tuple[NDArray[Any], NDArray[np.float16]]:
    """The largest weight takes the extra negative level, and the scale is then fitted by least squares."""
    largest = np.take_along_axis(blocks, abs(blocks).argmax(2)[..., None], 2)
    steps = np.where(largest == 0, np.float32(1), largest / -(limit + 1))
    levels = np.rint(blocks / steps).clip(-limit - 1, limit)
    scales = (blocks * levels).sum(2) / np.maximum((levels * levels).sum(2), 1)
    return levels, scales.astype(np.float16)


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """The root mean square, over the rows, of the error's length as a share of the row's."""
    errors, sizes = (np.square(each).sum(1) for each in (found - expected, expected))
    return float(np.sqrt(np.mean(errors / np.maximum(sizes, 1e-30))))
