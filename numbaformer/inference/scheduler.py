"""The step of all generation but beam search: schedule, run the model, process the logits, choose, finish.

A request waits, is prefilled, and then runs, gaining a token at each step. With a native language model,
requests join and leave the batch between steps (continuous batching). Every kernel gives a row the same bits
in any batch, so no text depends on the others.
"""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from numbaformer.core.decoding import LooksAheadError
from numbaformer.errors import InputError
from numbaformer.inference.logits import Logits
from numbaformer.inference.processors import Progress
from numbaformer.inference.request import Request, add_guided_token, add_tokens
from numbaformer.inference.runner import Runner
from numbaformer.inference.sampling import choose, note_log_probs
from numbaformer.inference.scores import Scores

_CHUNK, _CHUNK_ALONE = 128, 512  # prompt tokens in a pass, while other texts wait for it and while none does


class Budget(NamedTuple):
    """What may run at once."""

    rows: int = sys.maxsize
    tokens: int = sys.maxsize  # in the KV cache
    answer_tokens: int = sys.maxsize  # the most new tokens that a request is expected to need

    def cost(self, request: Request, max_length: int) -> int:
        return min(len(request.prompt) + min(request.limit, self.answer_tokens), max_length)


class Scheduler:
    """One thread calls `step` while it `is_busy`. `is_interactive` puts latency before throughput."""

    def __init__(self, runner: Runner, budget: Budget, is_interactive: bool = False) -> None:
        self.runner, self.budget = runner, budget
        self.waiting: deque[Request] = deque()  # any thread may append to it
        self.prefilling: list[Request] = []
        self.running: list[Request] = []
        self._vocab_size, self._max_length = runner.vocab_size, runner.max_length
        self._is_interactive = is_interactive
        self._is_decodes_turn = False
        self._may_outgrow: list[Request] = []  # the few that are under way and could pass the context's end

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.prefilling or self.running)

    def step(self) -> list[Request]:
        """One pass of the model. Returns the requests that have gained a token or have finished."""
        # 1. Schedule: cancelled requests leave, and waiting ones take what room there is.
        if cancelled := self._drop_cancelled():
            return cancelled
        self._admit()

        # 2. Run the model. Prefill and decode take turns.
        if self.prefilling and not (self.running and self._is_decodes_turn):
            requests, scores = self._prefill()
        else:
            requests, scores = self._decode()

        finished: list[Request] = []
        for rows, group in _sharing_rules(requests):
            try:
                # 3. Process the logits, and 4. choose a token for each request.
                logits = self._processed(scores, rows, group)
                finished += _add_chosen(logits, group)
            except InputError as error:  # the others go on
                for request in group:
                    request.finish_reason, request.error = "error", error
                finished += group

        # 5. Finish: what has ended leaves, and what has outgrown the context restarts from its newer half.
        self._release(finished)
        outgrown = [each for each in self._may_outgrow if each.slide(len(each.tokens), self._max_length)]
        if outgrown:
            self._restart()
        return requests

    def abort(self, error: Exception | None = None) -> list[Request]:
        """End the requests that are under way, as after a step that raised this error. Returns them."""
        requests = self.prefilling + self.running
        for request in requests:
            request.finish_reason, request.error = "error" if error else "cancelled", error
        self._release(requests)
        return requests

    def _drop_cancelled(self) -> list[Request]:
        cancelled = [request for request in self.prefilling + self.running if request.is_cancelled]
        while self.waiting and self.waiting[0].is_cancelled:
            cancelled.append(self.waiting.popleft())
        for request in cancelled:
            request.finish_reason = "cancelled"
        self._release(cancelled)
        return cancelled

    def _admit(self) -> None:
        """First come, first served. A request that passes the budget by itself runs alone."""
        rows = len(self.prefilling) + len(self.running)
        if not self.waiting or rows >= self.budget.rows or (rows and not self.runner.is_continuous):
            return
        tokens = sum(self.budget.cost(each, self._max_length) for each in self.prefilling + self.running)
        # Unless clients are waiting, refill only at half: a few large prefills are quicker than many small.
        if not self._is_interactive and (2 * rows > self.budget.rows or 2 * tokens > self.budget.tokens):
            return
        admitted: list[Request] = []
        while self.waiting and rows < self.budget.rows:
            tokens += self.budget.cost(self.waiting[0], self._max_length)
            if rows and tokens > self.budget.tokens:
                break
            admitted.append(self.waiting.popleft())
            rows += 1
        if admitted:
            self.prefilling += admitted
            self._may_outgrow += [request for request in admitted if request.may_outgrow(self._max_length)]
            for rules in {request.rules for request in admitted}:
                rules.constraints.check(self._vocab_size)
            for request in admitted:
                request.guide = request.rules.guide()
            self.runner.add(admitted)

    def _prefill(self) -> tuple[list[Request], Scores]:
        """The requests whose prompts this pass completes, and their scores."""
        chunks = self._chunks()
        begun, others = self.prefilling[: len(chunks)], self.prefilling[len(chunks) :]
        for request, chunk in zip(begun, chunks, strict=True):
            request.prefilled += len(chunk)
            request.unread = 0
        # Only the last chunk can fall short. Its request goes to the back, so that the prompts take turns.
        done = begun if begun[-1].prefilled == len(begun[-1].context) else begun[:-1]
        scores = self.runner.prefill(begun, chunks)
        self.prefilling = others + begun[len(done) :]
        self.running += done
        self._is_decodes_turn = True
        return done, scores

    def _chunks(self) -> list[list[int]]:
        """The tokens to prefill now, for each of the first few requests. Chunked prefill stalls no answer.

        A single token takes another attention kernel, which rounds differently. So no chunk is of one token,
        unless it is a whole prompt, and that has the pass to itself.
        """
        if not self._is_interactive:
            return [request.context[request.prefilled :] for request in self.prefilling]
        room = _CHUNK if self.running else _CHUNK_ALONE
        chunks: list[list[int]] = []
        for request in self.prefilling:
            left = request.context[request.prefilled :]
            if len(left) == 1:
                return chunks or [left]
            chunks.append(left if len(left) <= room + 1 else left[:room])
            room -= len(chunks[-1])
            if room < 2:
                break
        return chunks

    def _decode(self) -> tuple[list[Request], Scores]:
        self._is_decodes_turn = False
        try:
            return list(self.running), self.runner.decode(self.running)
        except LooksAheadError:  # a custom op that sees later tokens needs a whole pass for each new one
            self._restart()
            return self._prefill()

    def _processed(self, scores: Scores, rows: slice, requests: list[Request]) -> Logits:
        logits = Logits(scores, rows, self._vocab_size)
        if processors := requests[0].rules.processors:
            progress = Progress(
                counts=np.array([len(request.tokens) for request in requests]),
                limits=np.array([request.limit for request in requests]),
                texts=lambda: [request.prompt + request.tokens for request in requests],
                sources=lambda: [request.source for request in requests],
                guides=[request.guide for request in requests if request.guide],
            )
            for process in processors:
                process(logits, progress)
        return logits

    def _release(self, finished: list[Request]) -> None:
        if finished:
            self.prefilling = [request for request in self.prefilling if not request.finish_reason]
            self.running = [request for request in self.running if not request.finish_reason]
            self._may_outgrow = [request for request in self._may_outgrow if not request.finish_reason]
            self.runner.free(finished)

    def _restart(self) -> None:
        """Prefill all the running requests again."""
        restarted, self.running = self.running, []
        self.prefilling += restarted
        self.runner.free(restarted)
        self.runner.add(restarted)


def _add_chosen(logits: Logits, requests: list[Request]) -> list[Request]:
    """Returns the requests that finish."""
    rules = requests[0].rules
    tokens, log_probs = choose(logits, requests)
    if rules.logprobs is not None:
        log_probs = note_log_probs(logits, requests, tokens, rules.logprobs)
    if rules.grammar is None:
        return add_tokens(requests, tokens, log_probs)
    for request, token, log_prob in zip(requests, tokens, log_probs, strict=True):
        assert request.guide is not None
        add_guided_token(request, request.guide, token, log_prob)
    return [request for request in requests if request.finish_reason]


def _sharing_rules(requests: list[Request]) -> Iterator[tuple[slice, list[Request]]]:
    """Each run of requests that have the same rules, with its rows of the pass."""
    start = 0
    for _, members in groupby(requests, attrgetter("rules", "unread")):
        group = list(members)
        if not group[0].unread:  # or else the model has yet to catch up with their forced tokens
            yield slice(start, start + len(group)), group
        start += len(group)
