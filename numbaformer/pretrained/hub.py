"""Finding a checkpoint's files on the Hugging Face Hub, or in its cache."""

import re
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError

_SETTINGS = ["config.json", "*_config.json", "modules.json", "*Pooling/config.json", "*Normalize/config.json"]
_SETTINGS += ["config_sentence_transformers.json", "special_tokens_map.json", "added_tokens.json"]
_SETTINGS += ["chat_template.jinja"]
_CONTENTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_CONTENTS += ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "source.spm", "target.spm"]
_CONTENTS += ["adapter_model.safetensors"]


def is_hub_name(name: str) -> bool:
    """Whether this is no path that exists, and has the form `[owner/]model[@revision]`."""
    path = Path(name.partition("@")[0])
    if Path(name).exists() or (len(path.parts) > 1 and path.parent.is_dir()):
        return False
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name, re.ASCII) is not None


def download(name: str, *, contents: bool) -> Path:
    """The folder in the Hub's cache with a model's settings and, if asked, its weights and vocabulary."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Patient(tqdm):
        """A model that is already in the cache gets no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})  # type: ignore[no-untyped-call]

    model, _, revision = name.partition("@")
    patterns, log_in = _SETTINGS + _CONTENTS * contents, "log in with `hf auth login`, or set HF_TOKEN"
    try:
        return Path(
            snapshot_download(model, revision=revision or None, allow_patterns=patterns, tqdm_class=Patient)
        )
    except Exception as error:  # the client's errors and those of its HTTP library have no common base
        causes = error, error.__cause__
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            raise InputError(
                f"{model} is gated: accept its terms on its Hugging Face page, then {log_in}"
            ) from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise InputError(f"{model} has no branch, tag or commit {revision!r}") from None
        if isinstance(error, errors.RepositoryNotFoundError):
            raise InputError(
                f"there is no folder {name}, and the Hugging Face Hub has no such model that you may read. "
                f"If it is private, {log_in}"
            ) from None
        raise InputError(
            f"there is no folder {name}, and it could not be downloaded from the Hugging Face Hub. "
            f"Check the name and the network, or give a folder. ({str(error).splitlines()[0]:.400})"
        ) from None


def may_lack(name: str, snapshot: Path, file: str) -> bool:
    """Whether the model may have this file though the cache has not, since another library filled it."""
    from huggingface_hub import errors, hf_hub_download

    home, commit = snapshot.parents[1], snapshot.name
    known = snapshot / file, home / ".no_exist" / commit / file, home / "trees" / f"{commit}.json"
    if any(map(Path.exists, known)) or not any((home / part).is_dir() for part in ("blobs", ".no_exist")):
        return False
    try:
        hf_hub_download(name.partition("@")[0], file, revision=commit)  # which records its absence, too
    except Exception as error:
        return isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(
            error, errors.EntryNotFoundError
        )
    return False
