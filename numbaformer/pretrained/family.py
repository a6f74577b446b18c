"""What an architecture's file provides: a reading of `config.json`, and the names of the weights."""

import logging
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.nn import Config

log = logging.getLogger(__name__)

_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
# Options that any architecture may carry, and the only values with which they change nothing.
_NEUTRAL: dict[str, Any] = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # it names the checkpoint's own code
    "position_embedding_type": "absolute",
    "sliding_window": None,
    "transformers_weights": "model.safetensors",
}
# Bookkeeping, and settings of other heads, of generation, or of how transformers spends memory.
_IRRELEVANT = re.compile(
    r"_.*|.*_token_ids?|output_.*|return_dict.*|(summary|pooler)_.*|transformers(_version|\.js_config)|(torch_)?dtype|model_type"
    r"|architectures|id2label|label2id|num_labels|problem_type|initializer_range|use_cache|use_bfloat16|n_ctx"
    r"|gradient_checkpointing|chunk_size_feed_forward|finetuning_task|task_specific_params|directionality"
    r"|tokenizer_class|torchscript|tie_weights_|qa_dropout|reorder_and_upcast_attn|pretraining_tp|is_llama_config"
    r"|prefix|task_name|sep_token|cross_attention_hidden_size|tie_encoder_decoder|tf_legacy_loss|sentence_transformers"
    r"|sbert_ce_default_activation_function"
)


class Options:
    """One of a checkpoint's settings files, which notes what has been read of it."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self._values, self.file, self._read = dict(values), file, set[str]()

    def alias(self, **names: str) -> None:
        """transformers takes each of these keys in place of the one that it names."""
        for alias, name in names.items():
            self._values[name] = self.get(alias, self._values.get(name))

    def get(self, name: str, default: Any) -> Any:
        self._read.add(name)
        return default if self._values.get(name) is None else self._values[name]

    def require(self, name: str, *supported: Any) -> Any:
        """The option's value, which is the first of these by default, and must be one of them."""
        if (value := self.get(name, supported[0])) not in supported:
            choices = " or ".join(map(repr, supported))
            raise InputError(f"{name} = {value!r:.80} is not supported, only {choices} ({self.file})")
        return value

    def activation(self, name: str, default: str) -> str:
        return _ACTIVATIONS[self.require(name, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def finish(self, *known: re.Pattern[str]) -> None:
        """Check what any architecture's `config.json` may carry."""
        for name, neutral in _NEUTRAL.items():
            self.require(name, neutral)
        self.report_unread(_IRRELEVANT, *known)

    def report_unread(self, *known: re.Pattern[str]) -> None:
        given = [name for name, value in self._values.items() if value is not None and name not in self._read]
        if unread := [name for name in given if not any(each.fullmatch(name) for each in known)]:
            log.warning(f"{self.file} has {', '.join(unread):.300}, which this architecture does not use.")


class Architecture(NamedTuple):
    """A name on the left is ours, of a parameter or of its layer. `{}` stands for a block's number.

    Several names on the right are matrices that we keep as one, stacked in that order.
    """

    class_name: str  # how the names of transformers' classes begin
    prefix: str  # of the body's weights, in a model that has a head
    config: Callable[[Options], Config]
    body: Mapping[str, str | tuple[str, ...]]
    heads: Mapping[type[Model], tuple[str, Mapping[str, str]]]  # how the class's name ends, and the weights
    tokenizer_class: str  # unless the checkpoint names another
    transposed: bool = False  # whether the blocks' matrices are stored `[in, out]`
    first_position: int = 0  # the row of the position table that a first token takes

    def names(self, kind: type[Model], ours: str) -> tuple[bool, list[str]]:
        """Whether a parameter belongs to the body, and what the checkpoint calls its parts."""
        numbers, pattern = re.findall(r"\d+", ours), re.sub(r"\d+", "{}", ours)
        layer, _, last = pattern.rpartition(".")
        table: Mapping[str, Any] = {**self.body, **self.heads[kind][1]}
        key, ending = (pattern, "") if pattern in table else (layer, f".{last}")
        parts = [table[key]] if isinstance(table[key], str) else table[key]
        return key in self.body, [part.format(*numbers) + ending for part in parts]


def get_architecture(model_type: object) -> Architecture:
    """Each file of this package that sets `ARCHITECTURES` adds its own, by their `model_type`."""
    known: dict[str, Architecture] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "families")]):
        known |= getattr(import_module(f"{__package__}.families.{module.name}"), "ARCHITECTURES", {})
    if not isinstance(model_type, str) or model_type not in known:
        raise InputError(f"model_type {model_type!r} is not supported, only {', '.join(sorted(known))}")
    return known[model_type]
