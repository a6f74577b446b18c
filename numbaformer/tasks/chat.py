"""Teaching a language model to answer: conversations in its template, with a loss on the answers only."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from numbaformer.core.layout import pack
from numbaformer.core.shared_prefix import count_shared
from numbaformer.data import cache
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.passes import likelihood
from numbaformer.inference.truncation import most_characters
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.notices import warn_of
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Program
from numbaformer.tasks.common.spelling import check_spelling
from numbaformer.tasks.lm import CausalLM
from numbaformer.tasks.schemas.conversations import read_conversations
from numbaformer.text.chat import PLAIN_TEMPLATE, Message, count_characters, uses_tools
from numbaformer.text.json_style import JsonStyle
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.turns import TurnEncoder, Turns, learned_answers
from numbaformer.text.unicode import composed
from numbaformer.training import hyperparameters
from numbaformer.training.examples import Examples
from numbaformer.training.written_answers import Answer, score_answers

Conversation = tuple[list[Message], int]

_SCORED_AT_ONCE = 512  # tokens, whose logits are held together
_SPARE_TOKENS = 64  # for a written answer, beyond twice the longest that is expected
_PROGRAM = """\
def predict(text):
    ids = [{turn}]  # one turn, in the chat template
    return tokenizer.decode(run_ids(ids).tolist()[len(ids) :])
"""


class _Encoded(NamedTuple):
    """A conversation, with the sequences that hold as many of its answers as fit."""

    messages: list[Message]
    line: int
    sequences: list[Turns]


@dataclass(frozen=True)
class Chat(CausalLM):
    name = "chat"
    needs_base, has_long_rows, answers = True, True, True

    reads_message_fields: bool = False  # whether its run obeyed a message's weight, name and separate parts

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return min(3, hyperparameters.tuning_epochs(rows))

    @classmethod
    def of(cls, task: CausalLM) -> Self:
        """A model with no template gets a plain one. Whatever token ends an answer there, ends a text."""
        chat = cls(**{each.name: getattr(task, each.name) for each in fields(task)})
        if not chat.ends:
            tokenizer = chat.tokenizer.with_tokens("end")
            chat = replace(chat, tokenizer=tokenizer, end_id=tokenizer.end_id)
        if chat.chat_template is None:
            names = {index: name for name, index in chat.tokenizer.special_tokens.items()}
            variables = {**(chat.chat_variables or {}), "eos_token": names.get(chat.ends[0], "")}
            chat = replace(chat, chat_template=PLAIN_TEMPLATE, chat_variables=variables)
        _, answer = chat.chat_layout.answered(
            [{"role": role, "content": "x"} for role in ("user", "assistant")]
        )
        controls = [token for token in answer if token in chat.tokenizer.special_tokens.values()]
        if controls and set(controls).isdisjoint(chat.ends):
            return replace(chat, end_id=[controls[-1], *chat.ends])
        return chat

    @classmethod
    def read(cls, job: Job) -> Corpus:
        parts = job.loader.split(
            lambda data, report: read_conversations(data, job.loader.reading, report), "conversations"
        )
        return Corpus(
            parts, lambda: (m["content"] for row, _ in parts["training"] for m in row), {}, "conversations"
        )

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        earlier: Any = job.earlier
        task = cls.of(replace(earlier, tokenizer=tokenizer))
        for side, are_answers in (("prompts", False), ("answers", True)):
            check_spelling(
                cls, job, tokenizer, side, partial(_contents, corpus.parts["training"], are_answers)
            )
        if not job.resumed:
            task = replace(task, tokenizer=task.tokenizer.with_controls(task.ends), reads_message_fields=True)
        if any(uses_tools(messages) for messages, _ in corpus.parts["training"]):
            task = replace(task, chat_template=task.chat_layout.tool_template.template)  # for its exports too
        if style := JsonStyle.learn(_contents(corpus.parts["training"], are_answers=True)):
            task = replace(task, json_style=style._asdict())
        for role, conversations in corpus.parts.items():
            read = conversations if task.reads_message_fields else map(_bare, conversations)
            encoded = task._encoded(read, job.max_length, job.loader.reports[role])
            for block in in_blocks((turns for each in encoded for turns in each.sequences), 256):
                writer.append_sequences(role, *pack([each.ids for each in block]), task.tokenizer.vocab_size)
                writer.append(f"{role} answers", np.concatenate([each.is_learned for each in block]))
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train, valid = _examples(arrays, "training"), _examples(arrays, "validation")
        ids, start = train.inputs[0], int(arrays["training answers"].argmax())
        parts = ids[max(0, start - 24) : start], ids[start:]
        example = "… " + " → ".join(shown(self.tokenizer, part) for part in parts)
        amount = f"{len(train):,} conversations with {train.predictions.sum():,} tokens of answers"
        return Dataset(train, valid, amount, example)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        """The loss is over the answers' tokens and their end tokens. The model also writes each answer."""
        report, summed, count = LoadReport(data, "evaluation"), 0.0, 0
        answers: list[Answer] = []
        encoded = self._encoded(read_conversations(data, reading, report), self.max_length, report)
        for block in in_blocks(encoded, 1024):
            answers += self._written(engine, block, options)
            sequences = [turns for each in block for turns in each.sequences]
            targets = [np.where(each.is_learned, each.ids, IGNORE_INDEX) for each in sequences]
            found = likelihood(
                engine, [each.ids for each in sequences], targets, _SCORED_AT_ONCE, causal=True
            )
            summed += found.loss
            count += found.targets
        report.warn()
        scores = {"loss": summed / count, "perplexity": math.exp(min(summed / count, 700))}
        return scores | score_answers(answers) if answers else scores

    def _written(self, engine: Engine, block: Sequence[_Encoded], options: dict[str, Any]) -> list[Answer]:
        """Each answer follows the data's own earlier turns, whatever the model would have said in them."""
        prompts, expected, lines = [], [], []
        for messages, line, sequences in block:
            for index in learned_answers(messages):
                if index <= sequences[-1].last_answer:
                    prompts.append(messages[:index])
                    expected.append(self._expected(messages[: index + 1]))
                    lines.append(line)
        if not prompts:
            return []
        # An untuned model may go on for pages, and what is far too long is wrong however it ends.
        longest = max(map(len, self.tokenizer.encode_batch(expected)))
        options = {"max_new_tokens": 2 * longest + _SPARE_TOKENS, **options, "chat": True}
        found = self.predict(engine, prompts, lines, **options)
        warn_of(found, lines, "the evaluation data")
        rows = zip(lines, prompts, expected, found, strict=True)
        return [
            Answer(line, turns[-1]["content"], text, each["prediction"]) for line, turns, text, each in rows
        ]

    def _expected(self, messages: list[Message]) -> str:
        """The last answer. Tool calls are scored as the text that the template has for them."""
        if "tool_calls" not in messages[-1]:
            return str(messages[-1]["content"])
        return self.tokenizer.decode(self.chat_layout.answered(messages)[1]).strip()

    def client_program(self) -> Program:
        """The ids round a user's message are found as what two prompts share."""
        first = self.chat_layout.prompt([{"role": "user", "content": "one"}])
        second = self.chat_layout.prompt([{"role": "user", "content": "2"}])
        before = count_shared([first, second])
        after = count_shared([first[::-1], second[::-1]])
        turn = [*first[:before], "*encode(text)", *first[len(first) - after :]]
        source = _PROGRAM.format(turn=", ".join(map(str, turn)))
        return Program(source, output="sequences", closes_text=False)

    def is_chatting(self, options: Mapping[str, Any]) -> bool:
        return bool(options.get("chat", True))

    def _encoded(
        self, conversations: Iterable[Conversation], limit: int, report: LoadReport
    ) -> Iterator[_Encoded]:
        encoder, kept = TurnEncoder(self.chat_layout, self.ends, limit + 1), 0
        for messages, line in conversations:
            if not (answers := learned_answers(messages)):
                report.left_out["every answer has a weight of 0"].append(line)
                continue
            characters = list(accumulate(map(count_characters, messages)))
            sequences = encoder.encode(messages[: bisect_right(characters, most_characters(self))])
            kept += len(sequences)
            if sequences:
                yield _Encoded(messages, line, sequences)
            if not sequences or sequences[-1].last_answer != answers[-1]:
                what = "its later turns pass" if sequences else "it is over"
                report.left_out[f"{what} the limit of {limit} tokens (--max-length)"].append(line)
        if not kept and list(report.left_out) == ["every answer has a weight of 0"]:
            raise InputError(f"every {report.role} answer has a weight of 0")
        if not kept:
            raise InputError(
                f"every {report.role} conversation is over the limit of {limit} tokens (--max-length)"
            )


def _contents(conversations: Iterable[Conversation], are_answers: bool) -> Iterator[str]:
    for messages, _ in conversations:
        yield from (each["content"] for each in messages if (each["role"] == "assistant") == are_answers)


def _bare(conversation: Conversation) -> Conversation:
    """As a run without `reads_message_fields` saw it: only roles and contents, with nothing between parts."""
    messages, line = conversation
    bare = []
    for message in messages:
        content = composed("".join(message.get("content_parts", [message["content"]])))
        bare.append({"role": message["role"], "content": content})
    return bare, line


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    inputs, answers = cache.sequences(arrays, role), arrays[f"{role} answers"]
    flags = Packed(answers, inputs.ends, lambda i, own: np.where(own, inputs[i], IGNORE_INDEX))
    counts = np.add.reduceat(answers, inputs.ends - inputs.lengths(), dtype=np.int64)
    shared = min(count_shared(inputs), int(answers.argmax()) - 1) if len(inputs) else 0
    return Examples(inputs, flags, counts, inputs.lengths(), shared=max(0, shared))
