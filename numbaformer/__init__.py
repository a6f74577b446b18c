"""Train and run Transformers on Numba kernels, and ship them as ONNX.

Names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numbaformer.functional as functional
    from numbaformer import export, losses, nn, ops, plots, reference, testing
    from numbaformer.core.decoding import Decoding
    from numbaformer.core.kv_cache import KVCache
    from numbaformer.core.layout import Paired
    from numbaformer.core.loss import Loss
    from numbaformer.core.module import Module, Parameter
    from numbaformer.core.run import Run, Training
    from numbaformer.core.tensor import Tensor, Tokens
    from numbaformer.core.tensor_files import load_weights, save_weights
    from numbaformer.errors import DeviceError, Error, InputError
    from numbaformer.inference.decoder import Decoder
    from numbaformer.inference.engine import generate
    from numbaformer.models import (
        Classifier,
        Encoder,
        LanguageModel,
        MaskedLanguageModel,
        Model,
        Scorer,
        Seq2Seq,
        Tagger,
    )
    from numbaformer.nn import Config
    from numbaformer.ops import custom_op
    from numbaformer.pipeline import Pipeline, compare, distil, load, quantize, train
    from numbaformer.training import schedules
    from numbaformer.training.optimiser import AdamW
    from numbaformer.training.profile import Profile
    from numbaformer.training.trainer import Trainer

_SUBMODULES = {
    name: name for name in ("export", "functional", "losses", "nn", "ops", "plots", "reference", "testing")
}
_SUBMODULES["schedules"] = "training.schedules"
_HOMES = {
    "core.decoding": ("Decoding",),
    "core.kv_cache": ("KVCache",),
    "inference.decoder": ("Decoder",),
    "core.layout": ("Paired",),
    "core.module": ("Module", "Parameter"),
    "core.run": ("Run", "Training"),
    "core.loss": ("Loss",),
    "core.tensor": ("Tensor", "Tokens"),
    "errors": ("DeviceError", "Error", "InputError"),
    "models": (
        "Classifier",
        "Encoder",
        "LanguageModel",
        "MaskedLanguageModel",
        "Model",
        "Scorer",
        "Seq2Seq",
        "Tagger",
    ),
    "inference.engine": ("generate",),
    "core.tensor_files": ("load_weights", "save_weights"),
    "nn": ("Config",),
    "ops": ("custom_op",),
    "pipeline": ("Pipeline", "compare", "distil", "load", "quantize", "train"),
    "training.optimiser": ("AdamW",),
    "training.profile": ("Profile",),
    "training.trainer": ("Trainer",),
}

__all__ = [
    "AdamW", "Classifier", "Config", "Decoder", "Decoding", "DeviceError", "Encoder", "Error", "InputError",
    "KVCache", "LanguageModel", "Loss", "MaskedLanguageModel", "Model", "Module", "Paired", "Parameter",
    "Pipeline", "Profile", "Run", "Scorer", "Seq2Seq", "Tagger", "Tensor", "Tokens", "Trainer", "Training",
    "compare", "custom_op", "distil", "export", "functional", "generate", "load", "load_weights", "losses",
    "nn", "ops", "plots", "quantize", "reference", "save_weights", "schedules", "testing", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{_SUBMODULES[name]}")
    for home, names in _HOMES.items():
        if name in names:
            if home.startswith("core."):
                import_module(f"{__name__}.ops")  # which gives tensors their operators
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
