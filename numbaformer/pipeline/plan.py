"""What `train` would fit from scratch, for a benchmark that takes the steps itself."""

from pathlib import Path

from numbaformer.data.sources import Data
from numbaformer.pipeline.building import Plan, build
from numbaformer.pipeline.job import make_job
from numbaformer.pipeline.recipes import choose_recipe
from numbaformer.pipeline.tokenising import encode, read
from numbaformer.tasks.base import Task
from numbaformer.training.settings import Settings


def plan(
    kind: type[Task], data: Data, valid: Data | None, settings: Settings, folder: Path | None = None
) -> Plan:
    job = make_job(kind, data, valid, settings, folder)
    encoded = encode(kind, job, read(kind, job))
    return build(job, encoded, choose_recipe(job, encoded))
