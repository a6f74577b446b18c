"""The options of a training run. Each is a command-line option, a Python keyword and a TOML key.

What is None by default is chosen from the task's preset and the data.
"""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Final, Literal, Self, TypeAlias

from numbaformer.errors import InputError
from numbaformer.files import write_whole
from numbaformer.options import FLAG, FRACTION, POSITIVE, TEXT, Options, option, whole

Device: TypeAlias = Literal["cpu", "cuda"]
Precision: TypeAlias = Literal["float32", "bfloat16", "tf32", "int8", "int4"]
TrainingPrecision: TypeAlias = Literal["auto", "float32", "bfloat16", "tf32", "int8"]

_ALTERNATIVES = ("epochs", "steps", "minutes"), ("batch_size", "batch_tokens")
# What transformers, peft, Keras, scikit-learn and mlx-lm call our options.
AUTO: Final = "auto"  # the precision that `train` chooses
_PEERS_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs num_epochs n_epochs max_epochs",
    "steps": "max_steps iters max_iter num_iterations",
    "batch_size": "per_device_train_batch_size train_batch_size bs",
    "accumulate": "gradient_accumulation_steps accumulate_grad_batches",
    "warmup": "warmup_steps num_warmup_steps warmup_ratio",
    "max_length": "max_seq_length max_seq_len max_len block_size context_length",
    "from_": "model_name_or_path model_name base_model base pretrained checkpoint",
    "out": "output_dir output save_dir",
    "valid": "eval_dataset validation_data validation_file val dev",
    "data": "train_dataset train_file dataset",
    "resume": "resume_from_checkpoint",
    "overwrite": "overwrite_output_dir force",
    "progress": "verbose show_progress_bar disable_tqdm",
    "clip_norm": "max_grad_norm gradient_clip_val",
    "lora": "r rank lora_r lora_rank peft_config",
    "seed": "random_state random_seed",
    "save_every": "save_steps",
    "patience": "early_stopping early_stopping_patience",
    "precision": "bf16 fp16 dtype torch_dtype",
    "balance": "class_weight class_weights",
    "width": "hidden_size d_model n_embd",
    "layers": "num_hidden_layers num_layers n_layer",
    "heads": "num_attention_heads num_heads n_head nhead",
    "ffn_width": "intermediate_size d_ff dim_feedforward",
    "threads": "n_jobs num_threads",
    "folds": "cv",
    "labels": "candidate_labels classes",
}
_PRESET, _DATA = "[default: the preset's]", "[default: from the data]"


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    columns: str | None = option(
        TEXT,
        None,
        "A table's columns: names or numbers from 1, the target last. [default: detected]",
        "A,B[,C]",
    )
    header: bool | None = option(FLAG, None, "Whether row 1 names the columns. [default: detected]")
    encoding: str | None = option(TEXT, None, "The files' encoding, such as gb18030. [default: detected]")
    delimiter: str | None = option(
        TEXT, None, r"What stands between a table's cells; \t is a tab. [default: detected]", "CHARACTER"
    )
    labels: str | None = option(
        TEXT,
        None,
        "Learn these labels from texts that have none, and from any that have. A file has one a line, "
        "perhaps as NAME: DESCRIPTION.",
        "A,B|FILE",
    )
    exact_labels: bool | None = option(
        FLAG,
        None,
        "Take labels as they are spelled, or merge those such as Pos and pos. [default: ask if in doubt]",
    )
    label_separator: str | None = option(TEXT, None, "What stands between a text's several labels.", "TEXT")
    drop_copies: bool = option(
        FLAG, True, "Leave out the copies of held-out rows, if they are few. [default: on]"
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    from_: str | None = option(TEXT, None, "Fine-tune this folder or Hugging Face model.", "MODEL")
    freeze: int | None = option(whole(0), None, "Keep the embeddings and the lowest N layers as they are.")
    lora: int | None = option(whole(1, 1024), None, "Train only LoRA adapters of this rank.", "RANK")
    prefix: str | None = option(
        TEXT, None, "Put this before each source of translate, or each text of embed. It is saved.", "TEXT"
    )
    language: str | None = option(
        TEXT, None, "The language of recordings, such as en or zh. [default: found by listening]", "CODE"
    )
    window_seconds: int | None = option(
        whole(1), None, f"How much of a recording the model reads at once; less is faster. {_DATA}"
    )
    preset: str | None = option(
        TEXT, None, "tiny, small or base; or a recurrent lstm or rnn. [default: tiny]"
    )
    tokenizer: str | None = option(
        TEXT, None, "Learn a vocabulary, or read a tokenizer.json. [default: bpe]", "bpe|characters|FILE"
    )
    vocab_size: int | None = option(whole(1), None, f"The most tokens that a learned vocabulary has. {_DATA}")
    max_length: int | None = option(whole(2), None, f"The most tokens that the model reads. {_PRESET}")
    width: int | None = option(whole(1), None, f"Features a token. {_PRESET}")
    heads: int | None = option(whole(1), None, f"Attention heads; they must divide the width. {_PRESET}")
    ffn_width: int | None = option(whole(1), None, f"Features inside a feed-forward layer. {_PRESET}")
    layers: int | None = option(whole(1), None, f"Blocks in each stack. {_PRESET}")
    decoder_layers: int | None = option(
        whole(1), None, "Blocks in a translator's decoder. [default: --layers, or the preset's]"
    )
    norm: str | None = option(TEXT, None, f"Where the norm stands. {_PRESET}", "post|pre")
    activation: str | None = option(TEXT, None, f"relu, gelu, gelu_tanh, silu, swiglu or geglu. {_PRESET}")
    positions: str | None = option(TEXT, None, f"sinusoidal, learned or rotary. {_PRESET}")
    rms_norm: bool | None = option(FLAG, None, "Which norm. [default: LayerNorm]", "layer-norm")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(Options):
    lr: float | None = option(POSITIVE, None, f"The peak learning rate. {_DATA}")
    warmup: int | None = option(whole(0), None, f"Steps until the learning rate reaches its peak. {_DATA}")
    hold: float | None = option(
        FRACTION, None, f"The fraction of the run before the learning rate falls. {_PRESET}"
    )
    batch_tokens: int | None = option(whole(1), None, f"Tokens a batch; of a pair, the target's. {_DATA}")
    batch_size: int | None = option(whole(1), None, "Examples a batch, instead of --batch-tokens.")
    accumulate: int | None = option(whole(1), None, "Gradient accumulation: batches an update. [default: 1]")
    dropout: float | None = option(FRACTION, None, f"The dropout rate. {_DATA}")
    label_smoothing: float | None = option(
        FRACTION, None, "Label smoothing. [default: 0, or 0.1 to translate]"
    )
    sampled_softmax: int | None = option(
        whole(0), None, f"Train a text generator on N tokens of the vocabulary a step; 0 is all. {_DATA}"
    )
    augment: bool | None = option(
        FLAG, None, "Train on a random part of each picture, another in each epoch. [default: on]"
    )
    balance: bool | None = option(FLAG, None, "In classify, weight rare labels up. [default: off]")
    probe: bool | None = option(
        FLAG, None, "Fit a new head to the frozen encoder first. [default: unless pairs or tags are many]"
    )
    folds: int | None = option(
        whole(0, 100), None, f"Cross-validate in N folds, then train on all the rows; 1 holds out 5%. {_DATA}"
    )
    keep_start: bool | None = option(
        FLAG, None, "Keep the starting encoder if fine-tuning does it harm. [default: on, with no budget]"
    )
    keep_labels: bool | None = option(
        FLAG,
        None,
        "Keep the labels of --from, and add the data's to them. [default: if the data shares them]",
    )
    rehearse: bool | None = option(
        FLAG, None, "Guard kept labels against forgetting. [default: if the data has under 5 examples of any]"
    )
    weight_decay: float | None = option(
        FRACTION, None, "AdamW's weight decay. [default: 0.01, or the preset's]"
    )
    clip_norm: float = option(POSITIVE, 1.0, "The largest gradient norm.")
    seed: int = option(whole(0), 0, "Fixes the weights, the order, dropout and augmentation.")

    @property
    def probes_or_folds(self) -> bool:
        return bool(self.probe) or (self.folds or 0) > 1


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    epochs: int | None = option(whole(1), None, "Stop after N passes over the data.")
    steps: int | None = option(whole(1), None, "Stop after N updates.")
    minutes: float | None = option(POSITIVE, None, "Fit the schedule to M minutes of training.", "M")
    patience: int | None = option(
        whole(1), None, "Early stopping: validations with no gain. [default: 5 if there is no budget]"
    )
    save_every: int | None = option(whole(1), None, "Checkpoint every N steps, besides at validations.")
    device: Device = option(TEXT, "cpu", "Where to compute.", "cpu|cuda")
    precision: TrainingPrecision = option(
        TEXT,
        AUTO,
        "Of the products: float32, bfloat16, int8 on the cpu or tf32 on cuda. auto is the fastest that is "
        "known to keep the score.",
    )
    threads: int | None = option(whole(1), None, "How many processor threads to use. [default: all]")
    profile: bool | None = option(FLAG, None, "At the end, show each op's time. [default: off]")

    @property
    def has_budget(self) -> bool:
        return bool(self.epochs or self.steps or self.minutes)

    def planned_steps(self, steps_per_epoch: int) -> int | None:
        """The length of the run, if its budget says."""
        return self.epochs * steps_per_epoch if self.epochs else self.steps


@dataclass(frozen=True, kw_only=True)
class Settings(RuntimeOptions, Hyperparameters, ModelOptions, DataOptions):
    def __post_init__(self) -> None:
        if isinstance(self.columns, list | tuple):
            object.__setattr__(self, "columns", ",".join(map(str, self.columns)))
        if isinstance(self.labels, Collection) and not isinstance(self.labels, str):
            labels = dict(self.labels) if isinstance(self.labels, Mapping) else list(self.labels)
            object.__setattr__(self, "labels", json.dumps(labels, ensure_ascii=False, default=str))
        super().__post_init__()
        for group in _ALTERNATIVES:
            if len(given := [name for name in group if getattr(self, name) is not None]) > 1:
                raise InputError(f"give only one of {' and '.join(given)}")

    def updated(self, options: Mapping[str, Any]) -> Self:
        """A copy with the options that are not None. A new budget or batch limit replaces the old one."""
        values = asdict(self)
        options = {"from_" if name == "from" else name: value for name, value in options.items()}
        if unknown := options.keys() - values.keys():
            name = min(unknown)
            hint = meant_setting(name)
            raise InputError(f"there is no setting {name!r}" + (f"; did you mean {hint}?" if hint else ""))
        given = {name: value for name, value in options.items() if value is not None}
        for group in _ALTERNATIVES:
            if given.keys() & set(group):
                values.update(dict.fromkeys(group))
        return type(self)(**{**values, **given})

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which these fill whatever is still None."""
        return self.updated({name: value for name, value in defaults.items() if getattr(self, name) is None})


def meant_setting(name: str) -> str | None:
    """The option that an unknown name probably stands for: it may be misspelled, or another library's."""
    meanings = {theirs: ours for ours, names in _PEERS_NAMES.items() for theirs in names.split()}
    meanings |= {ours: ours for ours in (*_PEERS_NAMES, *(each.name for each in fields(Settings)))}
    closest = difflib.get_close_matches(name, meanings, n=1)
    return meanings[closest[0]] if closest and meanings[closest[0]] != name else None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's keys, which may be spelled with hyphens as the options are."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def write_toml(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values that are not None."""
    import tomli_w

    table = {name.rstrip("_"): value for name, value in values.items() if value is not None}
    write_whole(path, tomli_w.dumps(table).encode(errors="replace"))
