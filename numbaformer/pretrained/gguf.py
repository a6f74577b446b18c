"""A language model as one GGUF file, which llama.cpp and Ollama run."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.core.tensor_files import Pending
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.nn import Config
from numbaformer.pretrained.families.llama import Llama
from numbaformer.pretrained.family import Family, HubHead
from numbaformer.pretrained.vocabularies import QWEN_WORDS
from numbaformer.pretrained.weights import as_checkpoint
from numbaformer.text.tokenizer import Tokenizer, normalizers

ARCHITECTURES = {  # by the checkpoint's model_type
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# llama.cpp knows each way of cutting text into words by a name. These are the steps that each stands for.
_WORD_CUTTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (QWEN_WORDS,): "qwen2",
    (QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
}
_TYPES = gguf.GGMLQuantizationType


class Text(NamedTuple):
    """How the model reads and writes."""

    tokenizer: Tokenizer
    ends: Sequence[int]
    chat_template: str | None
    chat_variables: Mapping[str, Any]


def write_gguf(path: Path, family: Family, head: HubHead, model: Model, text: Text, int8: bool) -> None:
    """Matrices are in float16 or, with `int8`, in Q8_0. One tensor at a time is in memory."""
    if family.model_type not in ARCHITECTURES:
        raise InputError(f"GGUF is written for {', '.join(ARCHITECTURES)}, and this is {family.model_type}")
    architecture = ARCHITECTURES[family.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, model.config)
    _add_vocabulary(writer, text, model.config.vocab_size)

    tensors = _tensors(family, head, model)
    kinds = {name: _kind(name, tensor.shape, int8) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kinds[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            values = np.ascontiguousarray(tensor.read(), np.float32)
            if kinds[name] != _TYPES.F32 and not abs(values).max() <= np.finfo(np.float16).max:
                raise InputError(f"{name} holds a weight that float16 cannot")
            writer.write_tensor_data(gguf.quantize(values, kinds[name]))
    finally:
        writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_length)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_block_count(config.decoder_layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads or config.heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    (writer.add_layer_norm_rms_eps if config.rms_norm else writer.add_layer_norm_eps)(config.norm_eps)
    if config.positions == "rotary":
        writer.add_rope_freq_base(config.rotary_base)
        writer.add_rope_dimension_count(config.head_size)


def _tensors(family: Family, head: HubHead, model: Model) -> dict[str, Pending]:
    config, found = model.config, {}
    names = gguf.get_tensor_name_map(ARCHITECTURES[family.model_type], config.decoder_layers)
    read = lru_cache(maxsize=1)(Parameter.numpy)  # a fused matrix is read for each of its parts
    for theirs, tensor in as_checkpoint(family, head, model, read).items():
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise InputError(f"llama.cpp has no place for the tensor {theirs}")
        if family.transposed and name.startswith("blk."):
            tensor = Pending(tensor.shape[::-1], partial(_transposed, tensor.read))
        if family.model_type == "llama" and re.search(r"attn_[qk]\.", name):
            tensor = Pending(tensor.shape, partial(_interleaved, tensor.read, config.head_size))
        found[name] = tensor
    if isinstance(family, Llama) and np.ndim(scaling := family.rope_scaling(config)):
        if family.model_type != "llama":
            raise InputError(f"llama.cpp does not scale RoPE in this way for {family.model_type}")
        found["rope_freqs.weight"] = Pending(np.shape(scaling), partial(np.asarray, scaling))
    return found


def _transposed(read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    return read().T


def _interleaved(read: Callable[[], NDArray[Any]], head_size: int) -> NDArray[Any]:
    """llama.cpp's Llama rotates neighbouring features, where ours pairs the two halves of a head."""
    values = read()
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _kind(name: str, shape: Sequence[int], int8: bool) -> gguf.GGMLQuantizationType:
    if len(shape) == 1 or name.startswith("position_embd"):
        return _TYPES.F32
    has_whole_blocks = shape[1] % gguf.GGML_QUANT_SIZES[_TYPES.Q8_0][0] == 0
    return _TYPES.Q8_0 if int8 and has_whole_blocks else _TYPES.F16


def _add_vocabulary(writer: gguf.GGUFWriter, text: Text, size: int) -> None:
    """The table may have `size` rows for fewer tokens."""
    specification = text.tokenizer.specification
    model = specification["model"]
    if "merges" not in model:
        raise InputError("GGUF is written for byte-pair vocabularies, and this model's is of another kind")
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [gguf.TokenType.UNUSED] * size
    for token, i in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[i], kinds[i] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in specification.get("added_tokens", []):
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    if model.get("byte_fallback"):
        _add_sentencepiece(writer, specification, tokens, merges)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_word_cutter(specification))
        writer.add_token_merges([" ".join(each) for each in merges])
    _add_special_tokens(writer, text, tokens)


def _add_sentencepiece(
    writer: gguf.GGUFWriter, specification: dict[str, Any], tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp makes the token with the highest score first, so a score is minus the rank of a merge."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    cutter = specification.get("pre_tokenizer") or {}
    has_prefix = any(step["type"] == "Prepend" for step in normalizers(specification))
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(has_prefix or cutter.get("prepend_scheme", "never") != "never")


def _word_cutter(specification: dict[str, Any]) -> str:
    cutter = specification.get("pre_tokenizer") or {}
    steps = cutter.get("pretokenizers", [cutter])
    cuts = [
        step.get("pattern", {}).get("Regex", step.get("type"))
        for step in steps
        if step.get("use_regex", True)
    ]
    changes = [step["type"] for step in normalizers(specification) if step["type"] != "NFC"]
    changes += ["add_prefix_space" for step in steps if step.get("add_prefix_space")]
    if changes or tuple(cuts) not in _WORD_CUTTERS:
        raise InputError(f"llama.cpp cannot cut text as this vocabulary does, with {changes or cuts!s:.200}")
    return _WORD_CUTTERS[tuple(cuts)]


def _add_special_tokens(writer: gguf.GGUFWriter, text: Text, tokens: list[str]) -> None:
    special, first, _ = text.tokenizer.add_special_tokens([])
    setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(setters, text.ends, strict=False):
        add(end)
    # Told of no first token, llama.cpp would take an ordinary one for it.
    start = (
        special[0] if first else text.tokenizer.special_tokens.get(text.chat_variables.get("bos_token", ""))
    )
    start = next(iter(text.ends), 0) if start is None else start
    writer.add_bos_token_id(start)
    writer.add_add_bos_token(first > 0)
    writer.add_add_eos_token(False)
    if text.chat_template:
        known = {"bos_token": tokens[start], "eos_token": tokens[text.ends[0]] if text.ends else None}
        settings = [
            f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}"
            for name, value in text.chat_variables.items()
            if name in text.chat_template and value != known.get(name)
        ]
        writer.add_chat_template("".join(settings) + text.chat_template)
