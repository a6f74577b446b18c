"""Language modelling: predicting the next token of one long stream of text, and continuing prompts."""

import hashlib
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.inputs import SOURCES
from numbaformer.data.packed import Lazy
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Schema
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.constraints import Constraints
from numbaformer.inference.passes import likelihood
from numbaformer.inference.request import Request, TokenLogProbs
from numbaformer.inference.scheduler import Budget
from numbaformer.inference.search import USUAL_ANSWER, Generation, complete, stream
from numbaformer.inference.structured import GRAMMAR_OPTIONS
from numbaformer.inference.truncation import most_characters, unknown_text
from numbaformer.models import LanguageModel
from numbaformer.notices import Notice, list_lines, warn_of, with_notices
from numbaformer.pretrained.family import HubHead
from numbaformer.pretrained.generation import generation_config
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.tasks.base import (
    TASKS,
    Corpus,
    Dataset,
    Encoded,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    View,
    WebTask,
)
from numbaformer.tasks.common.web import web_chat, web_rules
from numbaformer.tasks.common.writing import (
    SEARCH_OPTIONS,
    ContinuingTask,
    TooLongError,
    confidence,
    rules_of,
    searching,
    was_cut,
    with_defaults,
    without_sampling,
)
from numbaformer.tasks.schemas.plain import IsConversationError, holds_pairs, stream_plain
from numbaformer.text.chat import ChatLayout, checked_variables, count_characters
from numbaformer.text.json_style import JsonStyle
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.stops import Stops
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples
from numbaformer.training.hyperparameters import Preset

log = logging.getLogger(__name__)

NEW_TOKENS, ANSWER_TOKENS = 100, 2048  # the default limits of a continuation, and of a chat model's answer
_END_MARKS = "<|endoftext|>", "</s>"  # what corpora put after a document, whatever model they are for
_END = "\ud800"  # stands for the end token in a text, which cannot itself hold this
_TUNING_CONTEXT, _SCORING_CONTEXT = 256, 1024  # the most tokens in a window, whatever the model could read
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 64, 8192  # counted over all beams; they bound the cache
_STRETCH, _LINE_END = 200_000, re.compile(r"\S(?=\n)")
_LINES_AT_ONCE = 256
_PROGRAM = """\
def predict(text):
    return tokenizer.decode(run(encode(text)).tolist())  # the prompt and its continuation
"""
_PRESETS = {
    "tiny": Preset(128, 4, 512, 4, 64, vocab_size=4_000, batch_tokens=1024, lr=3e-3, warmup=100),
    "small": Preset(384, 6, 1536, 6, 256, vocab_size=8_000, batch_tokens=4096, lr=1e-3, warmup=200),
    "base": Preset(768, 12, 3072, 12, 1024, vocab_size=32_000, batch_tokens=8192, lr=5e-4, warmup=2000),
}


@dataclass(frozen=True)
class Windows(Examples):
    """A stream, cut into windows that share one token with the next. Each epoch cuts it at other places."""

    stream: NDArray[Any] = field(kw_only=True)
    shifts: bool = field(kw_only=True)

    @classmethod
    def of(cls, stream: NDArray[Any], context: int, shifts: bool = False) -> "Windows":
        if len(stream) < 2:
            raise InputError("the text is one token long, which leaves nothing to predict")
        counts = np.minimum(context, np.arange(len(stream) - 1, 0, -context))
        return cls(_windows(stream, context, 0), None, counts, counts, stream=stream, shifts=shifts)

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], None]:
        context = int(self.predictions[0])
        return _windows(self.stream, context, int(generator.integers(context)) if self.shifts else 0), None

    def digest(self) -> str:
        """That of any `Examples`, with -1 after each window, but found many windows at a time."""
        digest, context = hashlib.sha256(), int(self.predictions[0])
        whole = sliding_window_view(self.stream, context + 1)[::context][: len(self) - 1]
        at_once = max(1, _STRETCH // context)
        for first in range(0, len(whole), at_once):
            windows = whole[first : first + at_once].astype("<i4")
            digest.update(np.insert(windows, context + 1, -1, axis=1).tobytes())
        digest.update(np.append(self.inputs[-1], -1).astype("<i4").tobytes())
        return digest.hexdigest()


def _windows(stream: NDArray[Any], context: int, shift: int) -> Lazy:
    """Those of the stream with its last `shift` tokens moved to the front."""

    def window(index: int) -> NDArray[np.int32]:
        start, stop = index * context - shift, min((index + 1) * context + 1, len(stream)) - shift
        return stream[np.arange(start, stop) if start < 0 else slice(start, stop)].astype(np.int32)

    return Lazy(-(-(len(stream) - 1) // context), window)


@dataclass(frozen=True)
class CausalLM(ContinuingTask):
    name, model_class, needs, template = "lm", LanguageModel, "a language model, such as GPT-2", "stream"
    presets = _PRESETS | _PRESETS["tiny"].recurrent(1, lstm=(256, 6e-3), rnn=(512, 3e-3))
    config, tuning_lr, dropout = {"encoder_layers": 0}, 3e-4, 0.0
    hub_head = HubHead("lm", "CAUSAL_LM")
    sample_options: ClassVar[Mapping[str, Any]] = {"chat": False}

    end_id: int | list[int] | None = None  # the token, or any of the tokens, that ends a text
    chat_template: str | None = None
    chat_variables: dict[str, Any] | None = None  # the special tokens that the template may name
    search: dict[str, Any] = field(default_factory=dict)  # a checkpoint's own defaults for the options
    constraints: dict[str, Any] = field(default_factory=dict)  # the tokens that it bans or forces
    ends_documents: bool = False  # whether it learned `end_id` from lines that end with that token's text
    json_style: dict[str, Any] | None = None  # that of the answers on which it was tuned

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader, earlier = job.loader, job.earlier
        marks = _end_marks(earlier) if not job.resumed or job.resumed.ends_documents else ()

        def spooled(data: Data, role: str) -> Spool[str]:
            return Spool(
                ([part] for part in _read(data, loader.reading, loader.reports[role], marks)), loader.folder
            )

        text = spooled(loader.data, "training")
        loader.remember_columns()
        length, at, count = sum(map(len, text)), 0, 0
        if loader.valid is None:
            count = min(100_000, max(16, length // 20))
            if length < 4 * count:
                raise InputError(f"{length} characters are too few to train and validate on")
            at = int(np.random.default_rng(loader.seed).integers(length - count))
            loader.notes.append(f"Held out {count:,} characters for validation; --valid gives your own.")
        held = (
            _between(text, (at, at + count)) if loader.valid is None else spooled(loader.valid, "validation")
        )
        if documents := sum(part.count(_END) for part in text):
            loader.notes.append(
                f"The text marks the end of {documents:,} documents, so the model learns to stop."
            )
        kept = partial(_between, text, (0, at), (at + count, length))
        return Corpus(
            {"training": kept(), "validation": held},
            lambda: (part.replace(_END, "\n") for part in _stretches(kept())),
            {"ends_documents": True} if documents else {},
            "lines",
        )

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        earlier: Any = job.earlier
        task = cls(tokenizer, job.max_length)
        if earlier:
            task = cls(**{each.name: getattr(earlier, each.name) for each in fields(cls)})
        task = replace(task, tokenizer=tokenizer, **corpus.fields)
        if corpus.fields and not task.ends:
            tokenizer = tokenizer.with_tokens("end")
            task = replace(task, tokenizer=tokenizer, end_id=tokenizer.end_id)
        for role, parts in corpus.parts.items():
            for ids in _encode(tokenizer, parts, task.ends[0] if corpus.fields else None):
                writer.append_ids(role, ids, tokenizer.vocab_size)
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        context = job.settings.max_length or min(job.max_length, _TUNING_CONTEXT)
        train = Windows.of(arrays["training"], context, shifts=True)
        valid = Windows.of(arrays["validation"], context)
        return Dataset(train, valid, f"{len(train.stream):,} tokens", shown(self.tokenizer, train.inputs[0]))

    @property
    def ends(self) -> tuple[int, ...]:
        return () if self.end_id is None else tuple(np.atleast_1d(self.end_id).tolist())

    @property
    def inputs(self) -> Schema:
        return SOURCES if self.chat_template else super().inputs

    @property
    def generation(self) -> Generation:
        limit = self.search.get("max_new_tokens", NEW_TOKENS)
        return Generation(
            None, self.ends, 0, limit, self.max_length, self.rules, without_sampling(self.search)
        )

    @property
    def view(self) -> View:
        return View("conversation" if self.chat_template else "stream")

    def with_beams(self, beams: int) -> Self:
        return replace(self, search=searching(self.search, beams))

    def encode(self, example: str) -> Encoded:
        """A bare prompt. It keeps its white space, and no special token closes it."""
        opening = _opening(self.tokenizer)
        [(ids, offsets)] = self.tokenizer.encode_with_offsets([example])
        return Encoded(opening + ids, [(0, 0)] * len(opening) + offsets)

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        chat = {"chat_template": files.vocabulary.chat_template, "chat_variables": files.vocabulary.named}
        return {"max_length": files.config.max_length, **files.generation(), **chat}

    def hub_settings(self) -> HubSettings:
        named = {name: token for name, token in (self.chat_variables or {}).items() if token != ""}
        chat = {"chat_template": self.chat_template, **named}
        return HubSettings(tokenizer=chat if self.chat_template else {}, generation=generation_config(self))

    def client_program(self) -> Program:
        return Program(_PROGRAM, output="sequences", closes_text=False)

    def web_task(self) -> WebTask:
        settings = {
            "rules": web_rules(self.search, self.generation),
            "new_tokens": NEW_TOKENS,
            "answer_tokens": ANSWER_TOKENS,
            "max_new_tokens": self.search.get("max_new_tokens"),
            "most_in_all": self.search.get("max_length"),
            "chat": web_chat(self) if self.chat_template else None,
        }
        return WebTask("lm", settings, ["@huggingface/jinja"] if self.chat_template else [])

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        """The continuation, as `generate.onnx` writes it."""
        search = {"temperature": 0, "beams": self.generation.sampling.beams}
        [found] = self.predict(engine, [text], [1], max_new_tokens=8, chat=False, **search)
        return {"max_new_tokens": 8, "prediction": found["prediction"]}

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "eos_token_id": self.end_id}

    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """Each prompt's continuation."""
        requests, stops = self.requests(texts, lines, options), Stops(options.get("stop"))
        if stops.texts:
            for request in requests:
                request.stop = partial(stops.are_reached, self.tokenizer, request.prompt)
        growth = max([USUAL_ANSWER, *(request.limit for request in requests)]) // USUAL_ANSWER
        scale = engine.batch_scale(growth * _TOKENS_AT_ONCE)
        complete(engine, requests, Budget(scale * _ROWS_AT_ONCE, scale * _TOKENS_AT_ONCE, USUAL_ANSWER))

        predictions = []
        for text, request in zip(texts, requests, strict=True):
            answer = "".join(stops.cut(self.detokenizer(request).spell(request.answer)))
            sureness = confidence(request.log_prob, len(request.tokens), options)
            result: Prediction = {"prediction": answer, "confidence": sureness}
            if "logprobs" in options:
                result["logprobs"] = list(map(self._described, request.logprobs[: len(request.answer)]))
            predictions.append(with_notices(result, self.notices(text, request)))
        return predictions

    def _described(self, found: TokenLogProbs) -> dict[str, Any]:
        def entry(token: int, log_prob: float) -> dict[str, Any]:
            spelled = b"".join(self.tokenizer.token_bytes[token : token + 1])
            return {"id": token, "token": spelled.decode(errors="backslashreplace"), "logprob": log_prob}

        return {**entry(found.token, found.log_prob), "top": [entry(*each) for each in found.top]}

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        return [
            self._worth_a_warning(each, options) for each in self.predict(engine, texts, lines, **options)
        ]

    def stream(self, engine: Engine, text: Any, line: int, **options: Any) -> Iterator[str]:
        [request], stops = self.requests([text], [line], options), Stops(options.get("stop"))
        if stops.texts:
            request.stop = partial(stops.are_reached, self.tokenizer, request.prompt)
        tokens = stream(engine, request)

        def pieces() -> Iterator[str]:
            with closing(tokens):
                yield from stops.cut(self.detokenizer(request).spell(tokens))
            result = with_notices({}, self.notices(text, request))
            warn_of([self._worth_a_warning(result, options)], [line])

        return pieces()

    def notices(self, text: Any, request: Request) -> list[Notice]:
        said = text if isinstance(text, str) else "\n".join(message["content"] for message in text)
        [found] = unknown_text(self, [said], [request.prompt])
        if len(request.prompt) + len(request.tokens) - 1 > self.max_length:  # the last token is never fed
            message = (
                f"The text outgrew the model's context of {self.max_length:,} tokens, so its end was written "
                "without the start of the prompt in view."
            )
            found.append({"code": "context", "message": message})
        if was_cut(request):
            message = "The text is unfinished: it stopped at the limit on new tokens."
            found.append({"code": "length", "message": message})
        return found

    def _worth_a_warning(self, result: Prediction, options: Mapping[str, Any]) -> Prediction:
        """A bare continuation is expected to run to its limit, so only its details say that it did."""
        if self.is_chatting(options) or any(name in options for name in GRAMMAR_OPTIONS):
            return result
        others = [notice for notice in result.get("notices", ()) if notice["code"] != "length"]
        return with_notices({name: value for name, value in result.items() if name != "notices"}, others)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """A chat model can be scored on conversations before it is tuned on them."""
        if not self.chat_template:
            return self._evaluate_text(engine, data, reading, options)
        rows: Any = list(data) if isinstance(data, Iterator) else data  # since they are read again
        if not holds_pairs(rows, reading):
            with suppress(IsConversationError):
                return self._evaluate_text(engine, rows, reading, options)
        chat: Any = TASKS["chat"]
        return dict(chat.of(self).evaluate(engine, rows, reading, **options))

    def _evaluate_text(
        self, engine: Engine, data: Data, reading: Reading, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Every token but the first is predicted once, from those before it in its window."""
        text = _read(data, reading, LoadReport(), _end_marks(self) if self.ends_documents else ())
        ids = np.concatenate(list(_encode(self.tokenizer, text, next(iter(self.ends), None))))
        self.check_options(options)  # only now is it known that these are no conversations
        windows = Windows.of(ids, min(self.max_length, _SCORING_CONTEXT))
        found = likelihood(engine, windows.inputs, windows.inputs, _SCORING_CONTEXT, causal=True)
        loss = found.loss / found.targets
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def requests(
        self, texts: Sequence[Any], lines: Sequence[int], options: Mapping[str, Any]
    ) -> list[Request]:
        own = "chat", "template_variables", "control_tokens", "stop", "logprobs"
        self.check_options(options, *own, *SEARCH_OPTIONS)
        chat, variables = self.is_chatting(options), checked_variables(options.get("template_variables", {}))
        if variables and not chat:
            raise InputError("template_variables are for a chat template: add --chat")
        if self.chat_template and not chat and "chat" not in options and min(lines, default=0) == 1:
            log.warning(
                "This is a chat model, and it was given a bare prompt to continue. For an answer, add --chat."
            )
        search = with_defaults(self.search, options, self.rules)
        rules = rules_of(search, self.tokenizer, self.ends, self.rules, JsonStyle(**self.json_style or {}))
        sampling, total = rules.sampling, search.get("max_length")
        limit = sampling.checked_limit(search.get("max_new_tokens"))
        if chat:
            prompts = self._chat_prompts(texts, lines, variables)
        else:
            prompts = self._bare_prompts(texts, lines, bool(options.get("control_tokens")))
        if long := [i for i, ids in enumerate(prompts) if len(ids) >= self.max_length]:
            raise self._too_long([lines[i] for i in long], f"{len(prompts[long[0]])}")

        def usual(prompt: list[int]) -> int:
            answer = min(ANSWER_TOKENS, max(NEW_TOKENS, self.max_length - len(prompt)))
            left = answer if chat or rules.grammar else NEW_TOKENS
            return max(min(left, total - len(prompt)) if total else left, sampling.min_new_tokens, 1)

        return [
            Request(prompt, limit or usual(prompt), rules, key=line - 1)
            for prompt, line in zip(prompts, lines, strict=True)
        ]

    def _bare_prompts(
        self, texts: Sequence[str], lines: Sequence[int], has_controls: bool
    ) -> list[list[int]]:
        """If a text's control tokens count, it may have the tokenizer's opening already."""
        self._check_characters(list(map(len, texts)), lines)
        opening = _opening(self.tokenizer)
        if has_controls:
            whole = map(self.tokenizer.encode_with_control_tokens, texts)
            encoded = [ids[len(opening) :] if ids[: len(opening)] == opening else ids for ids in whole]
        else:
            encoded = self.tokenizer.encode_batch(texts, special_tokens=False)
        blank = list(self.ends[:1]) or self.tokenizer.encode("\n", special_tokens=False)
        return [opening + ids or blank for ids in encoded]

    def _chat_prompts(
        self, texts: Sequence[Any], lines: Sequence[int], variables: dict[str, Any]
    ) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] if isinstance(text, str) else text for text in texts]
        in_variables = len(str(variables))
        self._check_characters([in_variables + sum(map(count_characters, chat)) for chat in chats], lines)
        return [self.chat_layout.prompt(chat, variables) for chat in chats]

    def _check_characters(self, counts: Sequence[int], lines: Sequence[int]) -> None:
        """A prompt that is far too long is refused before it is tokenised."""
        if long := [i for i, count in enumerate(counts) if count > most_characters(self)]:
            raise self._too_long([lines[i] for i in long], f"{counts[long[0]]:,} characters")

    def _too_long(self, lines: Sequence[int], size: str) -> TooLongError:
        return TooLongError(
            f"too long to continue: {list_lines(lines)}. A prompt must be shorter than the model's context "
            f"of {self.max_length} tokens, not {size}"
        )

    def is_chatting(self, options: Mapping[str, Any]) -> bool:
        return bool(options.get("chat"))

    @cached_property
    def chat_layout(self) -> ChatLayout:
        return ChatLayout(self.tokenizer, self.chat_template, self.chat_variables or {})

    @property
    def rules(self) -> Constraints:
        return Constraints(**self.constraints)


def _end_marks(task: Task | None) -> tuple[str, ...]:
    special = task.tokenizer.special_tokens if task else {}
    return *_END_MARKS, *(name for name, index in special.items() if index in getattr(task, "ends", ()))


def _read(data: Data, reading: Reading, report: LoadReport, end_marks: tuple[str, ...]) -> Iterator[str]:
    """The text, in parts. Where a line ends with one of the marks, so does a document."""
    ending = re.compile(f"(?:{'|'.join(map(re.escape, end_marks)) or '(?!)'})[ \t]*\n")
    for lines in in_blocks(stream_plain(data, reading, report, answers=False), _LINES_AT_ONCE):
        yield ending.sub(_END, "\n".join(lines) + "\n")


def _between(parts: Iterable[str], *spans: tuple[int, int]) -> Iterator[str]:
    """What these spans of the whole text hold."""
    before = 0
    for part in parts:
        yield from (part[max(0, start - before) : max(0, stop - before)] for start, stop in spans)
        before += len(part)


def _stretches(parts: Iterable[str]) -> Iterator[str]:
    """The text in parts that a tokenizer can hold. They meet where a line ends, and so where a token does."""
    text = ""
    for part in parts:
        text, start = text + part, 0
        while found := _LINE_END.search(text, start + _STRETCH):
            yield text[start : found.end()]
            start = found.end()
        text = text[start:]
    if text:
        yield text


def _encode(
    tokenizer: Tokenizer, parts: Iterable[str], end: int | None = None
) -> Iterator[NDArray[np.int32]]:
    packer, opening = Packer(tokenizer), _opening(tokenizer)
    between = opening if end is None else [end, *opening]  # documents
    yield np.array(opening, np.int32)
    for stretch in _stretches(parts):
        ids, lengths = packer.pack(stretch.split(_END))
        yield np.insert(ids, lengths.cumsum()[:-1].repeat(len(between)), between * (len(lengths) - 1))


def _opening(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    ids, first, _ = tokenizer.add_special_tokens([])
    return ids[:first]
