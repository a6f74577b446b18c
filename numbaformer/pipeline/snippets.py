"""The program in an export's README, which needs only ONNX Runtime and the tokenizers library."""

import json
from typing import Any

from numbaformer.tasks.base import Task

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


def run(ids):
    ids = np.array([{with_special}], np.int64)
    inputs = {{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}}
    return session.run(["{output}"], {{each.name: inputs[each.name] for each in session.get_inputs()}})[0][0]


def predict(text):
"""
_BODIES = {
    "translate": """\
    return tokenizer.decode(run(encode(text.strip())).tolist())  # of one sentence
""",
    "lm": """\
    return tokenizer.decode(run(encode(text)).tolist())  # the prompt and its continuation
""",
    "classify": """\
    return config["id2label"][str(run(encode(text.strip())[:{room}]).argmax())]
""",
    "embed": """\
    return run(encode(text.strip())[:{room}])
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
_OUTPUTS = {"translate": "sequences", "lm": "sequences", "embed": "sentence_embedding"}


def snippet(task: Task, folder: str) -> str | None:
    """It defines `predict(text)`. A task of the user's own has none."""
    if task.name not in _BODIES:
        return None
    tokenizer = task.tokenizer
    special, first, _ = tokenizer.add_special_tokens([])
    after = [] if task.name == "lm" else special[first:]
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
    return (_OPENING + _BODIES[task.name]).format(**facts)
