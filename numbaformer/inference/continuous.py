"""The runner of a native language model, whose requests join and leave one KV cache between steps."""

import numpy as np

from numbaformer.inference.decoder import Decoder
from numbaformer.inference.prefix_cache import PrefixCache
from numbaformer.inference.request import Request
from numbaformer.inference.rows import FilledSteps, NativeScores
from numbaformer.inference.runner import take_latest
from numbaformer.inference.scores import Scores
from numbaformer.inference.speculative import Speculation, is_worth_drafting


class ContinuousRunner:
    """A request that finds the runner idle decodes speculatively, whenever it is the only one running."""

    is_continuous = True

    def __init__(self, decoder: Decoder, prefixes: PrefixCache | None = None) -> None:
        self.decoder, self.cache, self.prefixes = decoder, decoder.cache, prefixes
        self.vocab_size: int = decoder.model.config.vocab_size
        self.max_length: int = decoder.model.config.max_length
        self.live = 0  # requests
        self._steps = FilledSteps(decoder)
        self._speculation: Speculation | None = None

    def add(self, requests: list[Request]) -> None:
        if self.prefixes is None:
            for request, sequence in zip(requests, self.cache.admit(len(requests)).tolist(), strict=True):
                request.sequence, request.prefilled = sequence, 0
        else:
            for request in requests:
                request.sequence, request.reused = self.prefixes.start(request.context)
                request.prefilled = request.reused
        self.live += len(requests)
        if self.live == 1 and requests[0].rules.sampling.may_speculate and is_worth_drafting(self.decoder):
            self._speculation = Speculation(self.decoder, requests[0])

    def prefill(self, requests: list[Request], chunks: list[list[int]]) -> Scores:
        hidden = self.decoder.extend([request.sequence for request in requests], chunks)
        self._steps.rows = 0  # the batch changes its size, so no filler can keep it
        # A custom op that mixes tokens may look ahead, and then what it gave for a prefix is of no use.
        if self.prefixes is not None and not self.cache.host_layers:
            for request in requests:
                if request.prefilled == len(context := request.context):
                    self.prefixes.keep(context, request.boundaries, request.sequence)
        return NativeScores(self.decoder, hidden)

    def decode(self, requests: list[Request]) -> Scores:
        if self._speculation:
            if requests == [self._speculation.request]:
                return self._speculation.decode()
            self._speculation.discard_draft()
        sequences = np.array([request.sequence for request in requests])
        if all(request.unread == 1 for request in requests):
            return self._steps(sequences, take_latest(requests))
        chunks = [request.take_unread() for request in requests]
        return NativeScores(self.decoder, self.decoder.catch_up(sequences, chunks))

    def free(self, requests: list[Request]) -> None:
        sequences = [request.sequence for request in requests if request.sequence >= 0]
        self.cache.free(sequences)
        self.live -= len(sequences)
        for request in requests:
            request.sequence = -1
        if self._speculation and self._speculation.request in requests:
            self._speculation = None
