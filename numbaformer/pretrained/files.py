"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError

_SETTINGS = ["config.json", "*_config.json", "modules.json", "*Pooling/config.json", "chat_template.jinja"]
_SETTINGS += ["config_sentence_transformers.json", "special_tokens_map.json", "added_tokens.json"]
_CONTENTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_CONTENTS += ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"]


def is_hub_name(name: str) -> bool:
    """Whether this is no path that exists, and has the form `model` or `owner/model`."""
    path = Path(name)
    if path.exists() or (len(path.parts) > 1 and path.parent.is_dir()):
        return False
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None


def download(name: str, *, contents: bool) -> Path:
    """The folder in the Hub's cache with a model's settings and, if asked, its weights and vocabulary."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Patient(tqdm):
        """A model that is already in the cache gets no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})  # type: ignore[no-untyped-call]

    try:
        return Path(
            snapshot_download(name, allow_patterns=_SETTINGS + _CONTENTS * contents, tqdm_class=Patient)
        )
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"there is no folder {name}, and the Hugging Face Hub has no such model that you may read"
        ) from None
    except Exception as error:  # the client's errors and those of its HTTP library have no common base
        raise InputError(
            f"there is no folder {name}, and it could not be downloaded from the Hugging Face Hub. "
            f"Check the name and the network, or give a folder. ({str(error).splitlines()[0]:.200})"
        ) from None


def read_json(path: Path, kind: type = dict) -> Any:
    """A file's object or list, which is empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else kind()
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise InputError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return value
