"""The seconds that a finished run's steps take with nothing round them: `python -m bench.bare_steps RUN`.

One epoch's batches are made beforehand and timed, and that time is multiplied by the run's epochs.
"""

import sys
import time
from pathlib import Path

import numbaformer as nf
from numbaformer.pipeline.plan import plan as make_plan
from numbaformer.tasks import get_task
from numbaformer.training.sampled_softmax import Sampler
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
    sampler = Sampler(plan.dataset.train, plan.model.config.vocab_size, settings.sampled_softmax, 0)
    start = time.perf_counter()
    for step, batch in enumerate(batches):
        trainer.accumulate([batch[:2]], sampler.draw(step, [batch]) if settings.sampled_softmax else None)
    print(round((time.perf_counter() - start) * settings.epochs, 1))
