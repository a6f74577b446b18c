"""The program in an export's README, which needs only ONNX Runtime and the tokenizers library."""

import json
from typing import Any

from numbaformer.inference.conversation import count_shared
from numbaformer.tasks.base import Task
from numbaformer.tasks.chat import Chat
from numbaformer.tasks.classify import Classify, MultiLabel
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.lm import Continue
from numbaformer.tasks.score import Score
from numbaformer.tasks.sequence import SequenceTask
from numbaformer.tasks.tag import Tag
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
_WINDOWS = """\
def parts(ids, size, count):
    length = size // 4 + math.ceil((len(ids) - size // 4) / count) if len(ids) > size else len(ids)
    starts = [i * (len(ids) - length) // max(1, count - 1) for i in range(count)]
    return [ids[start : start + length] for start in starts]


def windows(texts, sizes, passage):  # a long text is read in parts that overlap by a quarter
    if sum(map(len, texts)) > sum(sizes):
        sizes = [min(size, passage) for size in sizes]
    long = [(len(ids), size) for ids, size in zip(texts, sizes) if len(ids) > size]
    count = max([math.ceil((n - size // 4) / (size - size // 4)) for n, size in long], default=1)
    return zip(*(parts(ids, size, count) for ids, size in zip(texts, sizes)))


"""
_ONE_TEXT = """\
def read_text(text):  # [windows, outputs]
    a = encode({prefixed}text.strip())
    prompt, a = a[:{repeated}], a[{repeated}:]
    return np.array([run(prompt + a) for [a] in windows([a], [{room} - len(prompt)], {passage})])


"""
_PAIR = """\
def read_pair(pair):  # [windows, outputs]
    a, b = encode({prefixed}pair[0].strip()), encode(pair[1].strip())
    prompt, a = a[:{pair_repeated}], a[{pair_repeated}:]
    room, shorter = {pair_room} - len(prompt), min(len(a), len(b))
    shorter = shorter if shorter <= room * 3 // 4 else room // 2  # it stays whole if it can
    sizes, rows = [shorter, room - shorter] if len(a) <= len(b) else [room - shorter, shorter], []
    for a, b in windows([a, b], sizes, max({passage}, min(len(a), len(b)))):
        first, second = {first_text}, {second_text}
        rows.append(run_ids(first + second, [0] * len(first) + [1] * len(second)))
    return np.array(rows)


"""
_READS = {
    (1,): "read_text(text)",
    (2,): "read_pair(text)",
    (1, 2): "read_text(text) if isinstance(text, str) else read_pair(text)",
}
_EVIDENCE = """\
    for label in {labels} if not isinstance(text, str) else []:  # which one window can prove
        if label in logits.argmax(1):
            logits = logits[logits.argmax(1) == label]
"""
_WITHOUT_PROMPT = """\
    prefix = {prefix}  # whose tokens are not pooled
    tokens = run(encode((prefix + text).strip()){kept})[{unpooled}:]
    vector = {pooled}
    return {normalised}[:{features}]
"""
_POOLED = {"mean": "tokens.mean(0)", "first": "tokens[0]", "last": "tokens[-1]"}
_TOKEN_WINDOWS = """\
def read(ids, size={room}):  # a row of logits for each id. Windows overlap by half
    rows = []
    while (done := len(rows)) < len(ids):
        start = max(0, min(done - size // 4, len(ids) - size))
        stop = len(ids) if start + size >= len(ids) else start + size - size // 4
        rows.extend(run(ids[start : start + size])[{first} + done - start : {first} + stop - start])
    return rows


"""
_INSIDE_CLUSTER = """\
        if re.compile({pattern}).match(text, word.start()):  # inside an emoji, say
            tag = "O" if before == "O" else "I" + before[1:]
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
    logits = {read}
{evidence}    odds = np.exp(logits - logits.max(1, keepdims=True))
    probabilities = (odds / odds.sum(1, keepdims=True)).mean(0)
    return config["id2label"][str(probabilities.argmax())]
""",
    "multi_label": """\
    logits = {read}
    return [config["id2label"][str(i)] for i in np.flatnonzero(logits.max(0) > 0)]
""",
    "score": """\
    logits = {read}
    score = float(logits.mean() if isinstance(text, str) else logits.max())
    return {score}
""",
    "embed": """\
    return run(encode({prompted}.strip()){kept})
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
    logits, entities, place, before = read(encode(text)), [], 0, "O"
    for word in re.finditer(config["word_pattern"], text):
        count = len(encode(word[0]))  # a word's tag is read at its first token{lead_remark}
        tag = config["bio_tags"][logits[place{lead}].argmax()] if count else "O"
{inside_cluster}        if tag.startswith("I-") and tag[2:] == before[2:]:
            entities[-1]["end"] = word.end()
        elif tag != "O":
            entities.append({{"type": tag[2:], "start": word.start(), "end": word.end()}})
        place, before = place + count, tag
    return [{{"text": text[each["start"] : each["end"]], **each}} for each in entities]
""",
}
_OUTPUTS = {"translate": "sequences", "lm": "sequences", "chat": "sequences"}


def snippet(task: Task, folder: str) -> str | None:
    """It defines `predict(text)`. A task of the user's own has none."""
    if task.name not in _BODIES:
        return None
    tokenizer = task.tokenizer
    special, first, _ = tokenizer.add_special_tokens([])
    after = [] if isinstance(task, Continue) else special[first:]
    facts: dict[str, Any] = {
        "imports": "",
        "helper": "",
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
    body = _BODIES["multi_label" if isinstance(task, MultiLabel) else task.name]
    if isinstance(task, Embed):
        facts |= _embedder(task, facts["room"])
        body = body if task.include_prompt else _WITHOUT_PROMPT
    if isinstance(task, SequenceTask):
        facts |= _sequence_task(task, facts["room"])
    if isinstance(task, Tag):
        facts |= {"imports": "import re\nimport unicodedata\n", "helper": _TOKEN_WINDOWS.format(**facts)}
        pattern = task.cluster_pattern
        facts["inside_cluster"] = _INSIDE_CLUSTER.format(pattern=ascii(pattern)) if pattern else ""
    return (_OPENING + body).format(**facts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _embedder(task: Embed, room: int) -> dict[str, Any]:
    prefix = task.prefix()
    return {
        "output": "sentence_embedding" if task.include_prompt else "last_hidden_state",
        "prefix": _quoted(prefix),
        "prompted": f"({_quoted(prefix)} + text)" if prefix else "text",
        "kept": f"[-{room}:]" if task.truncation_side == "left" else f"[:{room}]",
        "unpooled": task.unpooled(prefix),
        "pooled": _POOLED[task.pooling],
        "normalised": "(vector / np.linalg.norm(vector))" if task.normalise else "vector",
        "features": task.features or "",
    }


def _sequence_task(task: SequenceTask, room: int) -> dict[str, Any]:
    prefixed = f"{_quoted(task.prefix)} + " if task.prefix else ""
    helper = _WINDOWS
    if 1 in task.texts_at_once:
        repeated = min(task.prefix_length, room // 3)
        helper += _ONE_TEXT.format(
            prefixed=prefixed, room=room, repeated=repeated, passage=task.passage(False)
        )
    if 2 in task.texts_at_once:
        helper += _PAIR.format(prefixed=prefixed, passage=task.passage(True), **_pair(task))
    facts = {"imports": "import math\n", "helper": helper, "read": _READS[task.texts_at_once]}
    if isinstance(task, Classify):
        facts["evidence"] = _EVIDENCE.format(labels=task.evidence) if task.evidence else ""
    if isinstance(task, Score):
        score = "(1 + math.tanh(score / 2)) / 2" if task.activation == "sigmoid" else "score"
        facts["score"] = f"{score} + {task.offset!r}" if task.offset else score
    return facts


def _round_a_turn(task: Chat) -> tuple[str, str]:
    """The ids before a user's message and after it, found as what two prompts share."""
    first, second = (task.chat_layout.prompt([{"role": "user", "content": text}]) for text in ("one", "2"))
    before, after = count_shared(first, second), count_shared(first[::-1], second[::-1])
    return "".join(f"{i}, " for i in first[:before]), "".join(f", {i}" for i in first[len(first) - after :])


def _pair(task: SequenceTask) -> dict[str, Any]:
    """The special tokens round each text of a pair."""
    ids, _, second = task.tokenizer.add_special_tokens([-1], [-2])
    spelled = [{-1: "*prompt, *a", -2: "*b"}.get(each, str(each)) for each in ids]
    room = task.max_length - len(ids) + 2
    return {
        "pair_room": room,
        "pair_repeated": min(task.prefix_length, room // 3),
        "first_text": f"[{', '.join(spelled[:second])}]",
        "second_text": f"[{', '.join(spelled[second:])}]",
    }
