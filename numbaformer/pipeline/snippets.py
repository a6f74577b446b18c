"""The program in an export's README, which needs only ONNX Runtime and the tokenizers library."""

import json
from typing import Any

from numbaformer.inference.conversation import count_shared
from numbaformer.tasks.base import Task
from numbaformer.tasks.chat import Chat
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.lm import Continue
from numbaformer.tasks.multi_label import MultiLabel
from numbaformer.tasks.sequence import SequenceTask
from numbaformer.tasks.translate import Translate

_OPENING = """\
import json
{imports}from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

folder = Path({folder})
config = json.loads((folder / "config.json").read_bytes())
session = InferenceSession(folder / "{graph}")
tokenizer, options = Tokenizer.from_file(str(folder / "tokenizer.json")), {{}}
if hasattr(tokenizer, "compile"):  # from version 1.0 on. Either way, a literal [SEP] or </s> is to stay text
    tokenizer, options = tokenizer.compile(), {{"encode_special_tokens": True}}
else:
    tokenizer.encode_special_tokens = True


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False, **options).ids


def run_ids(ids, types=0):
    ids = np.array([ids], np.int64)
    inputs = {{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids + types}}
    return session.run(["{output}"], {{each.name: inputs[each.name] for each in session.get_inputs()}})[0][0]


def run(ids):
    return run_ids({with_special})


{helper}def predict(text):
"""
_ONE_TEXT = """\
def logits(text):
    return run(encode(text.strip())[:{room}])


"""
_TEXT_OR_PAIR = """\
def logits(text):
    if isinstance(text, str):
        return run(encode(text.strip())[:{room}])
    a, b = (encode(each.strip()) for each in text)
    shorter = min(len(a), len(b), {pair_room} // 2)  # the longer text is cut first
    longer = {pair_room} - shorter
    a, b = (a[:longer], b[:shorter]) if len(a) > len(b) else (a[:shorter], b[:longer])
    first, second = {first_text}, {second_text}
    return run_ids(first + second, [0] * len(first) + [1] * len(second))


"""
_BODIES = {
    "translate": """\
    return tokenizer.decode(run(encode({before}text.strip())).tolist())  # of one sentence
""",
    "chat": """\
    ids = [{turn[0]}*encode(text){turn[1]}]  # one turn, in the chat template
    return tokenizer.decode(run_ids(ids).tolist()[len(ids) :])
""",
    "lm": """\
    return tokenizer.decode(run(encode(text)).tolist())  # the prompt and its continuation
""",
    "classify": """\
    return config["id2label"][str(logits(text).argmax())]
""",
    "multi_label": """\
    return [config["id2label"][str(i)] for i in np.flatnonzero(logits(text) > 0)]
""",
    "score": """\
    return float(logits(text)[0])
""",
    "embed": """\
    return run(encode({prompted}.strip())[:{room}])
""",
    "mlm": """\
    before, after = text.split("[MASK]")
    before = encode(before{trimmed})
    logits = run([*before, {mask}, *encode(after)])[{first} + len(before)]
    logits[{special}] = -np.inf  # the special tokens
    return tokenizer.decode([int(logits[:{vocab_size}].argmax())]).strip().removeprefix("##")
""",
    "tag": """\
    text = unicodedata.normalize("NFC", text)
    logits, entities, place, before = run(encode(text)), [], {first}, "O"  # up to {room} tokens
    for word in re.finditer(config["word_pattern"], text):
        count = len(encode(word[0]))  # a word's tag is read at its first token{lead_remark}
        tag = config["bio_tags"][logits[place{lead}].argmax()] if count else "O"
        if tag.startswith("I-") and tag[2:] == before[2:]:
            entities[-1]["end"] = word.end()
        elif tag != "O":
            entities.append({{"type": tag[2:], "start": word.start(), "end": word.end()}})
        place, before = place + count, tag
    return [{{"text": text[each["start"] : each["end"]], **each}} for each in entities]
""",
}
_OUTPUTS = {"translate": "sequences", "lm": "sequences", "chat": "sequences", "embed": "sentence_embedding"}


def snippet(task: Task, folder: str) -> str | None:
    """It defines `predict(text)`. A task of the user's own has none."""
    if task.name not in _BODIES:
        return None
    tokenizer = task.tokenizer
    special, first, _ = tokenizer.add_special_tokens([])
    after = [] if isinstance(task, Continue) else special[first:]
    facts: dict[str, Any] = {
        "imports": "import re\nimport unicodedata\n" * (task.name == "tag"),
        "folder": json.dumps(folder, ensure_ascii=False),
        "graph": "generate.onnx" if task.generation else "model.onnx",
        "with_special": f"[{', '.join(map(str, [*special[:first], '*ids', *after]))}]",
        "output": _OUTPUTS.get(task.name, "logits"),
        "room": task.max_length - len(special),
        "first": first,
        "lead": " + min(1, count - 1)" * tokenizer.is_characters,
        "lead_remark": " after the space" * tokenizer.is_characters,
        "trimmed": '.rstrip(" ")' * (not tokenizer.is_characters),
    }
    if task.name == "mlm":
        special = sorted(set(tokenizer.special_tokens.values()))
        facts |= {"mask": tokenizer.mask_id, "special": special, "vocab_size": tokenizer.vocab_size}
    if isinstance(task, Translate):
        facts["before"] = f"{json.dumps(task.prefix, ensure_ascii=False)} + " if task.prefix else ""
    if isinstance(task, Chat):
        facts["turn"] = _round_a_turn(task)
    prefix = task.prefix() if isinstance(task, Embed) else ""
    facts |= {
        "prompted": f"({json.dumps(prefix, ensure_ascii=False)} + text)" if prefix else "text",
        "helper": "",
    }
    if isinstance(task, SequenceTask):
        facts["helper"] = (_TEXT_OR_PAIR if 2 in task.texts_at_once else _ONE_TEXT).format(
            **facts, **_pair(task)
        )
    return (_OPENING + _BODIES["multi_label" if isinstance(task, MultiLabel) else task.name]).format(**facts)


def _round_a_turn(task: Chat) -> tuple[str, str]:
    """The ids before a user's message and after it, found as what two prompts share."""
    first, second = (task.chat_layout.prompt([{"role": "user", "content": text}]) for text in ("one", "2"))
    before, after = count_shared(first, second), count_shared(first[::-1], second[::-1])
    return "".join(f"{i}, " for i in first[:before]), "".join(f", {i}" for i in first[len(first) - after :])


def _pair(task: SequenceTask) -> dict[str, Any]:
    """The special tokens round each text of a pair."""
    if 2 not in task.texts_at_once:
        return {}
    ids, _, second = task.tokenizer.add_special_tokens([-1], [-2])
    spelled = [{-1: "*a", -2: "*b"}.get(each, str(each)) for each in ids]
    texts = {"first_text": spelled[:second], "second_text": spelled[second:]}
    return {"pair_room": task.max_length - len(ids) + 2} | {k: f"[{', '.join(v)}]" for k, v in texts.items()}
