"""A checkpoint's tokenizer: its `tokenizer.json`, or one made from the older files."""

from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.pretrained.files import read_json
from numbaformer.text.lines import read_lines
from numbaformer.text.tokenizer import Tokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SPECIAL = "[PAD] [UNK] [CLS] [SEP] [MASK] <s> <pad> </s> <unk> <mask> <|endoftext|>".split()  # noqa: SIM905


def read_tokenizer(folder: Path, settings: dict[str, Any], is_encoder: bool) -> Tokenizer:
    """`settings` is `tokenizer_config.json`."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer.load(folder / "tokenizer.json")
    try:
        if (folder / "vocab.txt").exists():
            specification = _word_pieces(folder, settings)
        elif (folder / "vocab.json").exists():
            specification = _byte_pairs(folder, settings, is_encoder)
        else:
            raise InputError("there is no tokenizer.json, vocab.txt, or vocab.json with merges.txt")
    except KeyError as error:
        raise InputError(f"the vocabulary has no token {error}") from None
    vocabulary = specification["model"]["vocab"]
    added = {token: {"id": vocabulary[token], "special": True} for token in _SPECIAL if token in vocabulary}
    added |= {token: {"id": index} for token, index in read_json(folder / "added_tokens.json").items()}
    for index, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = {**token, "id": int(index)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    entries = sorted(
        ({**flags, **entry, "content": token} for token, entry in added.items()), key=lambda e: e["id"]
    )
    return Tokenizer({"version": "1.0", "added_tokens": entries, **specification})


def _word_pieces(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    ids = {token: index for index, token in enumerate(read_lines(folder / "vocab.txt", "utf-8"))}
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def _byte_pairs(folder: Path, settings: dict[str, Any], is_encoder: bool) -> dict[str, Any]:
    ids, lines = read_json(folder / "vocab.json"), read_lines(folder / "merges.txt", "utf-8")
    splitter = {**_BYTE_LEVEL, "add_prefix_space": settings.get("add_prefix_space", False)}
    frame = splitter
    if is_encoder:
        frame = {"type": "RobertaProcessing", "cls": ["<s>", ids["<s>"]], "sep": ["</s>", ids["</s>"]]}
        frame |= {"trim_offsets": True, "add_prefix_space": splitter["add_prefix_space"]}
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return {
        "normalizer": None,
        "pre_tokenizer": splitter,
        "post_processor": frame,
        "decoder": _BYTE_LEVEL,
        "model": model,
    }
