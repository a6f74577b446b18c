"""Continuous batching: texts join and leave one KV cache between steps, and share each pass of the model.

Every kernel gives a row the same bits in any batch, so no text depends on the others.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.tensor import Tensor
from numbaformer.inference import search
from numbaformer.inference.constraints import NONE, Constraints
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.prefix_cache import PrefixCache
from numbaformer.inference.replay import MOST_ON_DEVICE
from numbaformer.inference.sampling_parameters import GREEDY, SamplingParameters
from numbaformer.inference.search import Candidates, Integers, Tokens

MOST_ROWS = 32
_CHUNK, _CHUNK_ALONE = 128, 512  # prompt tokens in a pass, while other texts wait for it and while none does


@dataclass(eq=False)
class Request:
    """A prompt to continue. It and its `limit` must fit in the model's context."""

    prompt: list[int]
    limit: int
    on_token: Callable[[int], bool]  # says whether to go on. It is given an end token too
    on_end: Callable[[BaseException | None], None]
    ends: Sequence[int] = ()
    strategy: SamplingParameters = GREEDY
    constraints: Constraints = NONE
    boundaries: Sequence[int] = ()  # between a chat's messages, up to which others may reuse the prompt
    is_cancelled: bool = False  # any thread may set it
    reused: int = 0  # tokens of the prompt that the cache held already

    def search(self, engine: search.Engine) -> Iterator[int]:
        return search.tokens_of(
            engine, self.prompt, self.limit, self.ends, self.strategy, 0, self.constraints
        )


class _Scores:
    """What follows each row of one pass. The rows share the work, whichever of them asks first."""

    def __init__(self, decoder: Decoder, hidden: Tensor) -> None:
        self._logits: Tensor = decoder.model.logits(hidden)
        self._candidates: dict[int, Candidates] = {}

    @cached_property
    def logits(self) -> NDArray[np.float32]:
        return self._logits.numpy()

    def candidates(self, row: int, count: int) -> Candidates:
        if count > MOST_ON_DEVICE:
            return search.best_candidates(self.logits[row, None], count)
        if count not in self._candidates:
            backend, shape = self._logits.run.backend, (self._logits.layout.tokens, count)
            ids, log_probs = backend.empty(shape, np.int32), backend.empty(shape, np.float32)
            backend.best_candidates(self._logits.data, ids, log_probs)
            self._candidates[count] = Candidates(backend.download(ids), backend.download(log_probs))
        found = self._candidates[count]
        return Candidates(found.ids[row, None], found.log_probs[row, None])


@dataclass(eq=False)
class _Row:
    """To its search it is the engine and the rows, though the scheduler has made each pass beforehand."""

    request: Request
    sequence: int  # in the KV cache
    read: int  # tokens of the prompt
    vocab_size: int
    max_length: int
    written: list[int] = field(default_factory=list)
    scores: tuple[_Scores, int] = field(init=False)  # and its row among them

    @cached_property
    def tokens(self) -> Iterator[int]:
        return self.request.search(self)

    def start(
        self,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: SamplingParameters,
    ) -> "_Row":
        return self

    def candidates(self, count: int) -> Candidates:
        return self.scores[0].candidates(self.scores[1], count)

    def logits(self) -> NDArray[np.float32]:
        return np.array(self.scores[0].logits[self.scores[1], None])

    def advance(self, parents: Integers, tokens: Integers) -> None:
        pass


class Scheduler:
    """One thread calls `step` while it `is_busy`. At their limits, the texts hold `budget` tokens."""

    def __init__(self, decoder: Decoder, budget: int) -> None:
        self.decoder, self.cache, self.budget = decoder, decoder.cache, budget
        self.waiting: deque[Request] = deque()  # any thread may append to it
        self.reading: list[_Row] = []
        self.writing: list[_Row] = []
        self.kept = PrefixCache(self.cache, budget // 2)
        self.cache.free(decoder.admit([[0, 0]])[0])  # which makes the cache's layers

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.reading or self.writing)

    def step(self) -> None:
        """Read a chunk of the prompts, and then write a token for every text that is under way."""
        for row in [row for row in self.reading + self.writing if row.request.is_cancelled]:
            self._leave(row)
        try:
            self._admit()
            if self.reading:
                self._read()
            if rows := list(self.writing):
                hidden = self.decoder.step([row.sequence for row in rows], [row.written[-1] for row in rows])
                self._choose(dict(enumerate(rows)), hidden)
        except Exception as error:
            for row in self.reading + self.writing:
                self._leave(row, error)

    def _admit(self) -> None:
        config = self.decoder.model.config
        while self.waiting:
            running, request = [row.request for row in self.reading + self.writing], self.waiting[0]
            needed = sum(len(each.prompt) + each.limit for each in (*running, request))
            if running and not request.is_cancelled and (len(running) == MOST_ROWS or needed > self.budget):
                return
            if self.waiting.popleft().is_cancelled:
                request.on_end(None)
                continue
            sequence, request.reused = self.kept.start(request.prompt)
            self.reading.append(_Row(request, sequence, request.reused, config.vocab_size, config.max_length))

    def _read(self) -> None:
        """The prompts take turns. No chunk is of one token, unless it is a whole prompt and read alone."""
        room, chunks = _CHUNK if self.writing else _CHUNK_ALONE, dict[_Row, list[int]]()
        for row in self.reading:
            left = row.request.prompt[row.read :]
            if room < 2 or (chunks and len(left) == 1):
                break
            chunks[row] = left if len(left) <= room + 1 else left[:room]
            room = 0 if len(left) == 1 else room - len(chunks[row])
        hidden = self.decoder.extend([row.sequence for row in chunks], list(chunks.values()))
        done = {}
        for index, (row, chunk) in enumerate(chunks.items()):
            row.read += len(chunk)
            self.reading.remove(row)
            if row.read < len(row.request.prompt):
                self.reading.append(row)
            else:
                done[index] = row
                self.writing.append(row)
                self.kept.keep(row.request.prompt, row.request.boundaries, row.sequence)
        if done:
            self._choose(done, hidden)

    def _choose(self, rows: dict[int, _Row], hidden: Tensor) -> None:
        scores = _Scores(self.decoder, hidden)
        for index, row in rows.items():
            row.scores, request = (scores, index), row.request
            try:
                row.written.append(token := next(row.tokens))
                if not request.on_token(token) or token in request.ends or len(row.written) == request.limit:
                    self._leave(row)
            except Exception as error:
                self._leave(row, error)
            del row.scores

    def _leave(self, row: _Row, error: BaseException | None = None) -> None:
        (self.reading if row in self.reading else self.writing).remove(row)
        self.cache.free([row.sequence])
        vars(row).pop("tokens", None)  # its search refers back to it
        row.request.on_end(error)
