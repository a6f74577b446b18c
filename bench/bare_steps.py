"""The seconds that a finished run's steps take with nothing round them: `python -m bench.bare_steps RUN`.

One epoch's batches are made beforehand and timed, and that time is multiplied by the run's epochs.
"""

import sys
import time
from pathlib import Path

import numbaformer as nf
from numbaformer.pipeline.plan import plan as make_plan
from numbaformer.tasks import get_task
from numbaformer.training.settings import Settings, read_toml

if __name__ == "__main__":
    used = read_toml(Path(sys.argv[1]) / "run.toml")
    plan = make_plan(
        get_task(used.pop("task")), used.pop("files"), used.pop("valid"), Settings().updated(used)
    )
    settings, batches = plan.settings, list(plan.dataset.train.batches(plan.settings))
    trainer = nf.Trainer(
        plan.model,
        nf.AdamW(1e-4),
        label_smoothing=settings.label_smoothing or 0.0,
        precision=settings.precision,
    )
    trainer.backend.set_threads(settings.threads)
    trainer.step(*batches[0][:2])
    start = time.perf_counter()
    for batch in batches:
        trainer.step(batch.inputs, batch.targets)
    print(round((time.perf_counter() - start) * settings.epochs, 1))
