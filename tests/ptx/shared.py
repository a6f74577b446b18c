"""Shared memory for a batch of blocks, with a detector of races.

A clock ticks at each barrier. Two accesses to a cell, one of them a write, are ordered if one thread made
both, if a barrier of the block lies between them, or if a barrier of a warp that holds both threads does.
Each cell keeps a stamp of its last write, `clock * TICK + thread`. Reads are only listed, since the next
barrier usually makes them irrelevant; they are folded into the cells when a write comes near them.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .errors import LaneError
from .memory import check_range, poisoned, put_rows, take_rows

SHARED_START = 1024  # the driver keeps the first kilobyte of each block
TICK = 1024  # more than any thread's index
UNWRITTEN, IN_FLIGHT = 0, np.iinfo(np.int32).max
MOST_LISTED_READS = 512


class Read(NamedTuple):
    rows: np.ndarray
    size: int
    lanes: np.ndarray
    clock: int
    block_synced: np.ndarray
    warp_synced: np.ndarray


class Copy(NamedTuple):
    rows: np.ndarray
    lanes: np.ndarray
    values: np.ndarray
    groups: np.ndarray  # how many groups each lane had committed before it


class SharedMemory:
    def __init__(self, blocks, threads, size, cell):
        self._size, self._cell = size, cell
        stride = -(-size // 16) * 16
        self._data = poisoned(blocks * stride)
        self._written = np.zeros(blocks * stride // cell, np.int32)
        self._thread = np.tile(np.arange(threads, dtype=np.int32), blocks)
        self._origin = np.repeat(np.arange(blocks) * stride - SHARED_START, threads)
        self._clock = TICK
        # For each lane, the clock after its last barrier of the block, and after its last of either kind.
        self._block_synced = self._warp_synced = np.full(blocks * threads, TICK, np.int32)
        self._all_synced = TICK  # stamps below this are ordered before everything to come
        self._reads = []
        self._read_extents = set()
        self._copies = []
        self._committed = np.zeros(blocks * threads, np.int32)
        # wgmma sees a write once a proxy fence follows it: the writer's before a barrier, or its own after.
        self._fenced = self._fenced_then_synced = self._synced_then_fenced = np.zeros_like(self._committed)
        self._holds = None  # for every 16 bytes, how many multiplies in flight read them

    def load(self, addresses, lanes, dtype, count):
        size = dtype.itemsize * count
        rows, extent = self._locate(addresses, lanes, size)
        self._stamps_to_read(rows, size, lanes)
        self._list_read(rows, size, lanes, extent)
        return take_rows(self._data, rows, dtype, count)

    def store(self, addresses, lanes, values):
        put_rows(self._data, self._claim(addresses, lanes, values.shape[1] * values.itemsize), values)

    def start_copy(self, addresses, lanes, values):
        """cp.async: the bytes belong to the copy until the thread waits for it."""
        rows = self._claim(addresses, lanes, values.shape[1])
        self._written.reshape(-1, values.shape[1] // self._cell)[rows] = IN_FLIGHT
        self._copies.append(Copy(rows, lanes, values, self._committed[lanes]))

    def commit_copies(self, lanes):
        self._committed[lanes] += 1

    def finish_copies(self, lanes, groups_left):
        limits = np.zeros_like(self._committed)
        limits[lanes] = self._committed[lanes] - groups_left
        copies, self._copies = self._copies, []
        for copy in copies:
            due = copy.groups < limits[copy.lanes]
            count = np.count_nonzero(due)
            if count < len(due):
                self._copies.append(Copy(*(part[~due] for part in copy)) if count else copy)
            if count:
                rows, owners, values, _ = copy if count == len(due) else (part[due] for part in copy)
                put_rows(self._data, rows, values)
                self._stamp(rows, values.shape[1], owners)

    def hold(self, addresses, readers):
        """wgmma: read 16 bytes at each of [warpgroups, count] addresses, until their rows are released."""
        lanes = readers.repeat(addresses.shape[1])
        rows, _ = self._locate(addresses.ravel(), lanes, 16)
        stamps = self._stamps_to_read(rows, 16, lanes)
        writers = stamps & TICK - 1
        unordered = stamps >= self._block_synced[lanes, None]  # even a reader's own: the other warps read too
        self._refuse(unordered, "read-after-write race", rows, 16, lanes, writers)
        published = self._fenced_then_synced[(lanes - self._thread[lanes])[:, None] + writers]
        unfenced = stamps >= np.maximum(published, self._synced_then_fenced[lanes, None])
        self._refuse(unfenced, "no fence.proxy.async between a write and wgmma", rows, 16, lanes)
        if self._holds is None:
            self._holds = np.zeros(len(self._data) // 16, np.int64)
        np.add.at(self._holds, rows, 1)
        return take_rows(self._data, rows, np.uint16, 8), rows.reshape(addresses.shape)

    def release(self, rows, *readers):
        """End a hold. It counts as a read, made now, by each of these lanes of every warpgroup."""
        np.subtract.at(self._holds, rows.ravel(), 1)
        for lanes in readers:
            self._list_read(rows.ravel(), 16, lanes.repeat(rows.shape[1]), (0, SHARED_START + self._size))

    def fence_proxy(self, mask):
        self._clock += TICK
        self._fenced = np.where(mask, np.int32(self._clock), self._fenced)
        self._synced_then_fenced = np.where(mask, self._block_synced, self._synced_then_fenced)

    def sync_blocks(self, mask, everyone):
        """A barrier for the lanes in `mask`, which is `everyone` if no other lane is still running."""
        self.sync_warps(mask)
        self._block_synced = np.where(mask, self._warp_synced, self._block_synced)
        self._fenced_then_synced = np.where(mask, self._fenced, self._fenced_then_synced)
        if everyone:
            self._all_synced = self._clock
            self._reads.clear()
            self._read_extents.clear()

    def sync_warps(self, mask):
        self._clock += TICK
        self._warp_synced = np.where(mask, np.int32(self._clock), self._warp_synced)

    def _locate(self, addresses, lanes, size):
        extent = check_range("shared", addresses, lanes, size, SHARED_START, SHARED_START + self._size)
        return (self._origin[lanes] + addresses.astype(np.intp)) >> size.bit_length() - 1, extent

    def _cells(self, records, rows, size):
        return records.reshape(-1, size // self._cell).take(rows, axis=0)

    def _stamps_to_read(self, rows, size, lanes):
        stamps = self._cells(self._written, rows, size)
        if stamps.min() == UNWRITTEN:
            self._refuse(stamps == UNWRITTEN, "read of shared memory never written", rows, size, lanes)
        self._check_last_write(stamps, "read-after-write", rows, size, lanes)
        return stamps

    def _list_read(self, rows, size, lanes, extent):
        self._reads.append(Read(rows, size, lanes, self._clock, self._block_synced, self._warp_synced))
        self._read_extents.add(extent)
        if len(self._reads) > MOST_LISTED_READS:
            self._fold_reads()

    def _stamp(self, rows, size, lanes):
        stamps = self._thread[lanes] + self._clock
        put_rows(self._written, rows, stamps.repeat(size // self._cell).reshape(len(rows), -1))
        return stamps

    def _claim(self, addresses, lanes, size):
        """Check and record a write, and return its rows."""
        rows, (low, high) = self._locate(addresses, lanes, size)
        self._check_last_write(self._cells(self._written, rows, size), "write-after-write", rows, size, lanes)
        if self._holds is not None:
            held = self._holds[rows * size // 16, None] > 0
            self._refuse(held, "write-after-read race with a pending wgmma", rows, size, lanes)
        if any(low < end and start < high for start, end in self._read_extents):
            self._check_readers(rows, size, lanes)
        stamps = self._stamp(rows, size, lanes)
        winners = self._cells(self._written, rows, size)[:, :1]
        self._refuse(winners != stamps[:, None], "write-after-write race", rows, size, lanes, winners % TICK)
        return rows

    def _check_last_write(self, stamps, kind, rows, size, lanes):
        latest = stamps.max()
        if latest < self._all_synced:
            return
        if latest == IN_FLIGHT:
            self._refuse(stamps == IN_FLIGHT, f"{kind} race with a pending cp.async", rows, size, lanes)
        writers, threads = stamps & TICK - 1, self._thread[lanes, None]
        ordered = (
            (stamps < self._block_synced[lanes, None])
            | (writers == threads)
            | (writers >> 5 == threads >> 5) & (stamps < self._warp_synced[lanes, None])
        )
        self._refuse(~ordered, f"{kind} race", rows, size, lanes, writers)

    @cached_property
    def _readers(self):
        """For each cell, the clock at its last read, and the lowest and highest thread that read it."""
        return np.zeros((3, len(self._written)), np.int32)

    def _fold_reads(self):
        clocks, lowest, highest = self._readers
        for read in self._reads:
            count = read.size // self._cell
            cells = (read.rows[:, None] * count + np.arange(count)).ravel()
            lanes = read.lanes.repeat(count)
            threads, before = self._thread[lanes], clocks[cells]
            own_warp = (lowest[cells] >> 5 == threads >> 5) & (highest[cells] >> 5 == threads >> 5)
            outdated = cells[
                (before < read.block_synced[lanes]) | own_warp & (before < read.warp_synced[lanes])
            ]
            clocks[cells], lowest[outdated], highest[outdated] = read.clock, TICK, 0
            np.minimum.at(lowest, cells, threads)
            np.maximum.at(highest, cells, threads)
        self._reads.clear()

    def _check_readers(self, rows, size, lanes):
        self._fold_reads()
        clocks, lowest, highest = (self._cells(records, rows, size) for records in self._readers)
        threads = self._thread[lanes, None]
        own_warp = (lowest >> 5 == threads >> 5) & (highest >> 5 == threads >> 5)
        ordered = (
            (clocks < self._block_synced[lanes, None])
            | (lowest == threads) & (highest == threads)
            | own_warp & (clocks < self._warp_synced[lanes, None])
        )
        others = np.where(lowest == threads, highest, lowest)
        self._refuse(~ordered, "write-after-read race", rows, size, lanes, others)

    def _refuse(self, faults, message, rows, size, lanes, others=None):
        if faults.any():
            i, cell = np.argwhere(faults)[0]
            byte = rows[i] * size - self._origin[lanes[i]] - SHARED_START + cell * self._cell
            other = "" if others is None else f" with thread {others[i, cell]}"
            raise LaneError(f"{message}{other}, at shared byte {byte}", lanes[i])
