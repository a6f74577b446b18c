"""A checkpoint's settings files: each key is obeyed, is known to change nothing, or is refused by name."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from numbaformer.errors import InputError
from numbaformer.options import POSITIVE, Rule, whole

log = logging.getLogger(__name__)

_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_ACTIVATIONS |= {"silu": "silu", "swish": "silu"}
# Options that any architecture may carry, and the only values with which they change nothing.
_NEUTRAL: dict[str, Any] = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # it names the checkpoint's own code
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
    r"|sbert_ce_default_activation_function|position_embedding_type|initializer_.*|init_std|classifier_dropout"
    # Early BARTs and Marians wrote down what their class fixes.
    r"|add_bias_logits|add_final_layer_norm|normalize_(before|embedding)|static_position_embeddings"
    r"|force_bos_token_to_be_generated|num_hidden_layers|classif_dropout|extra_pos_embeddings"
)


class SettingsFile:
    """One of a checkpoint's settings files, which notes what has been read of it."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.values, self.file, self._read = dict(values), file, set[str]()

    def alias(self, **names: str) -> None:
        """transformers takes each of these keys in place of the one that it names."""
        for alias, name in names.items():
            self.values[name] = self.get(alias, self.values.get(name))

    def get(self, name: str, default: Any) -> Any:
        self._read.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def require(self, name: str, *supported: Any) -> Any:
        """The option's value, which is the first of these by default, and must be one of them."""
        if (value := self.get(name, supported[0])) not in supported:
            choices = " or ".join(map(repr, supported))
            raise InputError(f"{name} = {value!r:.80} is not supported, only {choices} ({self.file})")
        return value

    def whole(self, name: str, default: int, least: int, most: int) -> int:
        return int(self._checked(name, default, whole(least, most), int))

    def positive(self, name: str, default: float | None) -> float:
        return float(self._checked(name, default, POSITIVE, int | float))

    def _checked(self, name: str, default: Any, rule: Rule, kind: Any) -> Any:
        if not isinstance(value := self.get(name, default), kind) or not rule.holds(value):
            raise InputError(f"{name} must be {rule.wanted}, not {value!r:.40} ({self.file})")
        return value

    def within(self, name: str) -> "SettingsFile":
        """The settings that are nested under a key."""
        if not isinstance(inner := self.get(name, {}), Mapping):
            raise InputError(f"{name} must be an object, not {inner!r:.40} ({self.file})")
        return SettingsFile(inner, f"{name} in {self.file}")

    def updated(self, changes: Mapping[str, Any]) -> "SettingsFile":
        return SettingsFile(self.values | dict(changes), self.file)

    def ignore(self, *names: str) -> None:
        """These change nothing in this architecture."""
        self._read.update(names)

    def activation(self, name: str, default: str) -> str:
        return _ACTIVATIONS[self.require(name, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def finish(self, *known: re.Pattern[str]) -> None:
        """Check what any architecture's `config.json` may carry."""
        for name, neutral in _NEUTRAL.items():
            if name not in self._read:
                self.require(name, neutral)
        self.report_unread(_IRRELEVANT, *known)

    def report_unread(self, *known: re.Pattern[str]) -> None:
        given = [name for name, value in self.values.items() if value is not None and name not in self._read]
        if unread := [name for name in given if not any(each.fullmatch(name) for each in known)]:
            log.warning(f"{self.file} has {', '.join(unread):.300}, which this architecture does not use.")
