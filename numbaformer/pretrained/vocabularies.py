"""A checkpoint's tokenizer, as transformers builds it.

For its own classes, such as `BertTokenizer`, transformers takes only the vocabulary from `tokenizer.json`,
and the rest from `tokenizer_config.json`. Its generic class reads the whole file, and so do we
for a class that we do not know.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numbaformer.data.lines import read_lines
from numbaformer.errors import InputError
from numbaformer.files import read_json
from numbaformer.pretrained.folders import Overlay, readable
from numbaformer.pretrained.sentencepiece import SOURCE, TARGET, read_model
from numbaformer.pretrained.settings import SettingsFile
from numbaformer.text.steps import NO_FLAGS, replacing, splitting
from numbaformer.text.tokenizer import Tokenizer, encoded_scores, normalizers

GENERIC = "PreTrainedTokenizerFast"

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_BERT = {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = {**_LLAMA, "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_QWEN = dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>")
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_USUAL_CONTROLS = {*_BERT.values(), *_ROBERTA.values(), *_GPT2.values()}

Specification = dict[str, Any]
Rebuilder = Callable[["Vocabulary", Specification], Specification]  # gives the parts that a class builds anew


class Vocabulary:
    """`settings` is `tokenizer_config.json`, with the chat template and the older files' tokens added."""

    def __init__(self, overlay: Overlay, named_class: str | None, usual_class: str) -> None:
        self.folder = overlay.holding("tokenizer.json", "vocab.txt", "vocab.json")
        self.settings = _settings(overlay)
        self.options = options = SettingsFile(self.settings, "tokenizer_config.json")
        options.require("auto_map", None)
        options.require("fix_mistral_regex", False)
        options.require("fast_tokenizer_files", [])
        self.specification = _read_files(self.folder)
        self._build, usual = self._choose_class(named_class or usual_class, usual_class)
        inputs = options.get("model_input_names", ["token_type_ids"] if usual is _BERT else [])
        self._has_segments = "token_type_ids" in inputs
        named = {f"{name}_token": token for name, token in usual.items()} | self.settings
        extra = options.get("extra_special_tokens", {})
        named |= extra if isinstance(extra, dict) else {}
        self.named = {name: _content(token) for name, token in named.items() if name.endswith("_token")}
        self.named = {name: token for name, token in self.named.items() if isinstance(token, str)}

    def _choose_class(self, default: str, usual_class: str) -> tuple[Rebuilder, dict[str, str]]:
        """How to build the tokenizer, and the special tokens that it has unless the settings name others."""
        kind = str(self.options.get("tokenizer_class", default)).removesuffix("Fast")
        is_byte_level = "ByteLevel" in str(self.specification.get("pre_tokenizer"))
        is_generic = kind in ("PreTrainedTokenizer", "TokenizersBackend")
        if is_generic or (kind == "LlamaTokenizer" and is_byte_level):
            return _CLASSES[GENERIC]
        if kind in _CLASSES:
            return _CLASSES[kind]
        if not (self.folder / "tokenizer.json").exists():
            raise InputError(
                f"tokenizer_class = {kind!r:.60} is supported only with a tokenizer.json, and there is none"
            )
        self.options.require("word_tokenizer_type", "basic")  # MeCab and its kin run outside that file
        return _generic, _BERT if usual_class == "BertTokenizer" else {}

    @property
    def truncation_side(self) -> str:
        stored = str((self.specification.get("truncation") or {}).get("direction", "right")).lower()
        return str(self.options.require("truncation_side", *dict.fromkeys([stored, "right", "left"])))

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        if isinstance(template, list):  # of several, by name
            template = {each["name"]: each["template"] for each in template}
        if not isinstance(template, dict):
            return template
        usual, with_tools = template.get("default"), template.get("tool_use")
        if not (isinstance(usual, str) and isinstance(with_tools, str)):
            return usual
        # Jinja drops the line break after a tag, and the one at the end of a template.
        usual, with_tools = usual.removesuffix("\n"), with_tools.removesuffix("\n")
        return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{usual}{{% endif %}}"

    def tokenizer(self, end_ids: list[int], size: int) -> Tokenizer:
        """The owner's markers are one token each in text. Control tokens, such as [SEP], stay text."""
        added = self._added_tokens(end_ids)
        specification = {**self.specification, "added_tokens": added}
        mask = self.named.get("mask_token")
        # BART's summarisers have no row for their mask.
        if added and added[-1]["content"] == mask and added[-1]["id"] == size:
            kept = {token: index for token, index in _ids(specification).items() if token != mask}
            specification |= {"added_tokens": added[:-1], "model": {**specification["model"], "vocab": kept}}
        try:
            specification |= self._build(self, specification)
        except KeyError as error:
            raise InputError(f"the vocabulary has no token {error}") from None
        if not self._has_segments:
            specification["post_processor"] = _one_segment(specification.get("post_processor"))
        try:
            return Tokenizer(specification)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the tokenizer cannot be built: {error}") from None

    def of_a_translator(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The task's fields that say how a target is cut into tokens, and put together again."""
        is_bpe = "merges" in tokenizer.specification["model"]
        found: dict[str, Any] = {
            "cleans_spaces": bool(self.options.get("clean_up_tokenization_spaces", False)) and not is_bpe,
            "hidden_ids": self._hidden_ids,
        }
        if self._build is _marian:
            pieces, normalizer = read_model(self.folder / TARGET, _ids(tokenizer.specification))
            if normalizer not in [None, *normalizers(tokenizer.specification)]:
                raise InputError(f"{SOURCE} and {TARGET} normalise text differently, which is not supported")
            found["target_scores"] = encoded_scores([score for _, score in pieces])
        return found

    def ends(self, specification: Specification, first: str, last: str) -> tuple[list[Any], list[Any]]:
        """Two named tokens, each with its id."""
        ids = _ids(specification) | {token["content"]: token["id"] for token in specification["added_tokens"]}
        start, end = self.named[f"{first}_token"], self.named[f"{last}_token"]
        return [start, ids[start]], [end, ids[end]]

    def _added_tokens(self, end_ids: list[int]) -> list[dict[str, Any]]:
        options, ids = self.options, _ids(self.specification)
        added = {token["content"]: dict(token) for token in self.specification.get("added_tokens") or ()}
        for content, index in read_json(self.folder / "added_tokens.json").items():
            added.setdefault(content, {**NO_FLAGS, "id": index, "content": content, "normalized": True})
        for index, token in options.get("added_tokens_decoder", {}).items():
            given = {key: value for key, value in token.items() if key != "__type"}
            added[token["content"]] = {**NO_FLAGS, **given, "id": int(index)}
        extra = [*options.get("additional_special_tokens", []), *options.get("extra_special_tokens", [])]
        extra = [token for token in map(_content, extra) if token not in self.named]
        usual = [] if (self.folder / "tokenizer.json").exists() else sorted(_USUAL_CONTROLS & ids.keys())
        for content in (*self.named.values(), *extra, *usual):
            if content not in added and (content in ids or content in extra):
                fresh = max([len(ids) - 1, *(token["id"] for token in added.values())]) + 1
                index = ids.get(content, fresh)
                added[content] = {**NO_FLAGS, "id": index, "content": content, "special": True}
        self._hidden_ids = sorted(token["id"] for token in added.values() if token["special"])
        template, processor = self.chat_template or "", str(self.specification.get("post_processor"))
        for content, token in added.items():
            is_named = content in _USUAL_CONTROLS or content in self.named.values() or token["id"] in end_ids
            in_chat = content in template or (template and re.fullmatch(r"<\|.*\|>", content))
            is_control = in_chat or repr(content) in processor or options.get("split_special_tokens", False)
            token["special"] = is_named or (token["special"] and bool(is_control))
        return sorted(added.values(), key=lambda token: token["id"])


def _settings(overlay: Overlay) -> dict[str, Any]:
    folder = overlay.holding("tokenizer_config.json")
    settings = read_json(readable(folder / "tokenizer_config.json"))
    if "added_tokens_decoder" not in settings:  # which took the older file's place
        older = read_json(readable(folder / "special_tokens_map.json"))
        settings |= {name: _content(token) for name, token in older.items()}
    templates = (_chat_template(each.path) for each in overlay.folders)
    if template := next(filter(None, templates), None):
        settings["chat_template"] = template
    return dict(settings)


def _chat_template(folder: Path) -> Any:
    if (file := readable(folder / "chat_template.jinja")).exists():
        return file.read_text("utf-8")
    return read_json(folder / "tokenizer_config.json").get("chat_template")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _ids(specification: Specification) -> dict[str, int]:
    vocabulary = specification["model"]["vocab"]
    return vocabulary if isinstance(vocabulary, dict) else {entry[0]: i for i, entry in enumerate(vocabulary)}


def _read_files(folder: Path) -> Specification:
    if (folder / "tokenizer.json").exists():
        specification: Specification = read_json(readable(folder / "tokenizer.json"))
        if not isinstance(specification.get("model"), dict) or "vocab" not in specification["model"]:
            raise InputError("tokenizer.json has no vocabulary")
        return specification
    if (folder / "vocab.txt").exists():
        tokens = read_lines(readable(folder / "vocab.txt"), "utf-8")
        return {"version": "1.0", "model": {"vocab": {token: index for index, token in enumerate(tokens)}}}
    if not (folder / "vocab.json").exists():
        raise InputError("there is no tokenizer.json, vocab.txt, or vocab.json with merges.txt")
    if (folder / SOURCE).exists():
        ids = read_json(folder / "vocab.json")
        tags = [
            {**NO_FLAGS, "id": i, "content": tag} for tag, i in ids.items() if re.fullmatch(">>.*<<", tag)
        ]
        return {"version": "1.0", "added_tokens": tags, "model": {"vocab": ids}}
    lines = read_lines(readable(folder / "merges.txt"), "utf-8")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "model": {"vocab": read_json(readable(folder / "vocab.json")), "merges": merges},
    }


def _generic(vocabulary: Vocabulary, specification: Specification) -> Specification:
    """The file as it is. With only `vocab.json` and `merges.txt`, they are byte-level."""
    if (vocabulary.folder / "tokenizer.json").exists():
        return {}
    return _gpt2(vocabulary, specification)


def _bert(vocabulary: Vocabulary, specification: Specification) -> Specification:
    options, stored = vocabulary.options, specification.get("normalizer") or {}
    if "do_lower_case" not in vocabulary.settings and stored.get("lowercase") is False:
        raise InputError(
            "tokenizer.json keeps letter case, but transformers lowers it when tokenizer_config.json has no "
            "do_lower_case: set that key"
        )
    start, end = vocabulary.ends(specification, "cls", "sep")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents", None),
            "lowercase": options.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": start, "sep": end},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": vocabulary.named["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": _ids(specification),
        },
    }


def _mpnet(vocabulary: Vocabulary, specification: Specification) -> Specification:
    ends = vocabulary.ends(specification, "cls", "sep")
    return {**_bert(vocabulary, specification), "post_processor": _post_processor(*ends, False)}


def _gpt2(vocabulary: Vocabulary, specification: Specification) -> Specification:
    options = vocabulary.options
    splitter = {**_BYTE_LEVEL, "add_prefix_space": options.get("add_prefix_space", False)}
    if not (vocabulary.folder / "tokenizer.json").exists():
        for name in ("add_bos_token", "add_eos_token"):
            options.require(name, False)
    model = {"type": "BPE", "vocab": _ids(specification), "merges": _merges(vocabulary, specification)}
    return {"normalizer": None, "pre_tokenizer": splitter, "decoder": _BYTE_LEVEL, "model": model}


def _qwen(vocabulary: Vocabulary, specification: Specification) -> Specification:
    parts = _gpt2(vocabulary, specification)
    steps = [splitting(QWEN_WORDS), {**parts["pre_tokenizer"], "use_regex": False}]
    return {
        **parts,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _roberta(vocabulary: Vocabulary, specification: Specification) -> Specification:
    parts = _gpt2(vocabulary, specification)
    spaced = parts["pre_tokenizer"]["add_prefix_space"]
    return {**parts, "post_processor": _post_processor(*vocabulary.ends(specification, "cls", "sep"), spaced)}


def _xlm_roberta(vocabulary: Vocabulary, specification: Specification) -> Specification:
    if not (vocabulary.folder / "tokenizer.json").exists():
        return _roberta(vocabulary, specification)
    ends = _post_processor(*vocabulary.ends(specification, "bos", "eos"), False)
    spaced = vocabulary.options.get("add_prefix_space", True)
    return {**_unigram(specification, 3, spaced), "post_processor": ends}


def _t5(vocabulary: Vocabulary, specification: Specification, unknown: int = 2) -> Specification:
    end, _ = vocabulary.ends(specification, "eos", "eos")
    return {**_unigram(specification, unknown, True), "post_processor": _template(end)}


def _marian(vocabulary: Vocabulary, specification: Specification) -> Specification:
    vocabulary.options.require("separate_vocabs", False)
    pieces, normalizer = read_model(vocabulary.folder / SOURCE, ids := _ids(specification))
    source = {**specification, "normalizer": normalizer, "model": {"vocab": pieces}}
    return _t5(vocabulary, source, ids[vocabulary.named["unk_token"]])


def _unigram(specification: Specification, unknown: int, spaced: bool) -> Specification:
    """SentencePiece's way of cutting text."""
    if not isinstance(pieces := specification["model"]["vocab"], list):
        raise InputError("the tokenizer_class needs a tokenizer.json with a Unigram vocabulary")
    spacer = _metaspace("always" if spaced else "never", split=True)
    return {
        "normalizer": next(
            (step for step in normalizers(specification) if step["type"] == "Precompiled"), None
        ),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spacer]},
        "decoder": spacer,
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown, "byte_fallback": False},
    }


def _llama(vocabulary: Vocabulary, specification: Specification) -> Specification:
    spaced = vocabulary.options.get("add_prefix_space", True)
    scheme, decoders = "never", [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if spaced:
        scheme = "always" if vocabulary.options.get("legacy", False) else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "vocab": _ids(specification), "merges": _merges(vocabulary, specification)}
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {**model, "fuse_unk": True, "byte_fallback": True},
    }


def _merges(vocabulary: Vocabulary, specification: Specification) -> Any:
    if "merges" not in specification["model"]:
        raise InputError(
            f"the tokenizer_class needs byte-pair merges, which {vocabulary.folder.name} does not have"
        )
    return specification["model"]["merges"]


def _metaspace(scheme: str, split: bool) -> Specification:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _post_processor(start: list[Any], end: list[Any], spaced: bool) -> Specification:
    return {
        "type": "RobertaProcessing",
        "cls": start,
        "sep": end,
        "trim_offsets": True,
        "add_prefix_space": spaced,
    }


def _template(end: list[Any], start: list[Any] | None = None) -> Specification:
    """It puts `end` after each text, and any `start` before the first. Each is a token with its id."""
    first, second = ([{"Sequence": {"id": name}}, {"SpecialToken": {"id": end[0]}}] for name in "AB")
    if start:
        first.insert(0, {"SpecialToken": {"id": start[0]}})
    tokens = {name: {"id": name, "ids": [i], "tokens": [name]} for name, i in filter(None, (start, end))}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}


def _one_segment(processor: Specification | None) -> Specification | None:
    """transformers gives such a model no `token_type_ids`, so a pair's second text is in segment 0 too."""
    if processor and processor["type"] == "BertProcessing":
        processor = _template(processor["sep"], start=processor["cls"])
    if not processor or processor["type"] != "TemplateProcessing":
        return processor
    return processor | {
        key: [{kind: {**piece, "type_id": 0} for kind, piece in entry.items()} for entry in processor[key]]
        for key in ("single", "pair")
    }


_CLASSES: dict[str, tuple[Rebuilder, dict[str, str]]] = {
    GENERIC: (_generic, {}),
    "BertTokenizer": (_bert, _BERT),
    "DistilBertTokenizer": (_bert, _BERT),
    "GPT2Tokenizer": (_gpt2, _GPT2),
    "RobertaTokenizer": (_roberta, _ROBERTA),
    "XLMRobertaTokenizer": (_xlm_roberta, _ROBERTA),
    "LlamaTokenizer": (_llama, _LLAMA),
    "BartTokenizer": (_roberta, _ROBERTA),
    "MarianTokenizer": (_marian, _T5),
    "MPNetTokenizer": (_mpnet, {**_ROBERTA, "unk": "[UNK]"}),
    "Qwen2Tokenizer": (_qwen, _QWEN),
    "T5Tokenizer": (_t5, _T5),
    "WhisperTokenizer": (_gpt2, _GPT2),
}


def client_settings(
    tokenizer: Tokenizer, origin: dict[str, Any] | None, max_length: int, segments: bool
) -> dict[str, Any]:
    """A `tokenizer_config.json` with which transformers and its kin give this tokenizer's ids."""
    special, steps = tokenizer.special_tokens, [step["type"] for step in normalizers(tokenizer.specification)]
    usual = (item for each in (_GPT2, _ROBERTA, _BERT) for item in each.items() if item[1] in special)
    named = {f"{name}_token": token for name, token in usual if origin is not None or name == "pad"}
    pair, _, second = tokenizer.add_special_tokens([0], [0])
    inputs = ["input_ids", "attention_mask"]
    if segments and second < len(pair):
        inputs.insert(1, "token_type_ids")
    settings = {**named, "clean_up_tokenization_spaces": False, **(origin or {}), "model_input_names": inputs}
    if steps != ["BertNormalizer"]:  # another class would build its own normalizer, which composes no accents
        settings["tokenizer_class"] = GENERIC
    return {**settings, "model_max_length": max_length}
