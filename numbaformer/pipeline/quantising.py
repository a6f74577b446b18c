"""Writing a model in int8 or int4."""

from pathlib import Path
from typing import cast

from numbaformer.core.quantised import save_quantised
from numbaformer.errors import InputError
from numbaformer.files import FilePath, read_json, staged_folder, write_json
from numbaformer.kernels import QUANTISED
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.folders import CONFIG
from numbaformer.pipeline.loading import load
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pretrained.folders import Folder
from numbaformer.training.records import WEIGHTS
from numbaformer.training.settings import Precision


def quantize(
    path: FilePath, out: FilePath, precision: str = "int8", model: Builder | None = None
) -> Pipeline:
    """Write the model at `path` to a new or empty folder, with the results that it has in `precision`."""
    if precision not in QUANTISED:
        raise InputError(f"a model is quantised to {' or '.join(QUANTISED)}, not to {precision!r}")
    if stored := Folder(path).precision:
        raise InputError(f"{path} is in {stored} already: quantise the model that it came from")
    with staged_folder(Path(out)) as staging:
        pipe = load(path, model=model, precision=cast(Precision, precision))
        pipe.describe(staging)
        write_json(staging / CONFIG, {**read_json(staging / CONFIG), "precision": precision})
        save_quantised(pipe.model, staging / WEIGHTS)
    return load(out, model=model)
