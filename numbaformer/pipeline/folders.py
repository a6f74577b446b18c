"""The files of a model's folder, and the guards against overwriting any."""

import os
from pathlib import Path

from numbaformer.data.cache import CACHE, is_cache
from numbaformer.errors import InputError
from numbaformer.pretrained.adapters import ADAPTER, ADAPTER_CONFIG
from numbaformer.training.records import CHECKPOINT, HISTORY, TIMES, WEIGHTS

CONFIG, TOKENIZER, RUN = "config.json", "tokenizer.json", "run.toml"


def check_vacant(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a model needs a folder")
    files = [
        folder / name for name in (WEIGHTS, ADAPTER, ADAPTER_CONFIG, CHECKPOINT, CONFIG, TOKENIZER)
    ] + list(folder.glob("*.onnx"))
    if found := [file.name for file in files if os.path.lexists(file)]:
        advice = ", or --resume its run" if is_resumable(folder) else ""
        raise InputError(f"{folder} already holds a model ({found[0]}): choose another folder{advice}")


def check_vacant_for_run(folder: Path) -> None:
    """A run replaces no file that it did not write."""
    check_vacant(folder)
    names = [RUN, HISTORY, TIMES, *[CACHE] * (not is_cache(folder / CACHE))]
    if found := [name for name in names if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder} holds {' and '.join(found)}, which a run would replace: choose another --out"
        )


def is_resumable(folder: Path) -> bool:
    return (folder / RUN).exists() and (folder / CHECKPOINT).exists()
