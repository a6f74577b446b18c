"""The files of a model's folder, and the guard against overwriting one."""

from pathlib import Path

from numbaformer.errors import InputError
from numbaformer.training.records import CHECKPOINT, WEIGHTS

CONFIG, TOKENIZER, RUN = "config.json", "tokenizer.json", "run.toml"


def check_vacant(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a model needs a folder")
    files = [folder / name for name in (WEIGHTS, CHECKPOINT, CONFIG, TOKENIZER)] + list(folder.glob("*.onnx"))
    if found := [file.name for file in files if file.exists()]:
        advice = ", or --resume its run" if is_resumable(folder) else ""
        raise InputError(f"{folder} already holds a model ({found[0]}): choose another folder{advice}")


def is_resumable(folder: Path) -> bool:
    return (folder / RUN).exists() and (folder / CHECKPOINT).exists()
