"""The stages of distillation: read the texts, plan the student, fit it, and compare it with its teacher."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from numbaformer.data.sources import Data
from numbaformer.errors import InputError
from numbaformer.files import FilePath, remove_shared, write_json
from numbaformer.pipeline.distillation.course import Course, answers
from numbaformer.pipeline.distillation.encoders import plan_encoder
from numbaformer.pipeline.distillation.report import Report
from numbaformer.pipeline.distillation.texts import read_texts
from numbaformer.pipeline.distillation.translators import plan_translator
from numbaformer.pipeline.fitting import Place, fit
from numbaformer.pipeline.folders import DISTILLATION, RUN, RunFolder
from numbaformer.pipeline.loading import load
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.precision import choose_precision
from numbaformer.pipeline.signatures import DistilArguments, takes
from numbaformer.pipeline.training import open_training_device
from numbaformer.recipes.imitation import Imitation, SoftTargets
from numbaformer.recipes.student_options import StudentOptions, split_options
from numbaformer.training.display import Display
from numbaformer.training.distributed.ranks import join
from numbaformer.training.records import CHECKPOINT, Callback, check_callback
from numbaformer.training.settings import Settings, read_toml


@takes(DistilArguments)
def distil(
    teacher: Pipeline | FilePath,
    texts: Data,
    *,
    out: FilePath,
    valid: Data | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Pipeline:
    """Train a student about `speedup` times as fast as the teacher, into the folder `out`, and return it.

    `texts` is a file, a list of `Path`s, or what `predict` takes. They need no labels. `valid` is labelled
    data on which both models are scored. The folder's `distillation.json` compares the two.
    """
    wishes, settings = split_options(options)
    check_callback(callback)
    ranks, display = join(), Display(progress)
    if ranks.size > 1:
        raise InputError("distil runs in one process, not under mpiexec")
    with ExitStack() as held:
        folder = RunFolder(Path(out), held, writes=True)
        folder.open(resume, overwrite)
        if folder.resumes:
            _check_unchanged(folder.path, wishes, settings)
        backend = open_training_device(settings, ranks)
        name = "the teacher" if isinstance(teacher, Pipeline) else str(teacher)
        if not isinstance(teacher, Pipeline):
            folder.check_is_not_read(name, "distil")
            teacher = load(teacher, device=settings.device)
        imitation = _checked_imitation(teacher, settings)
        folder.lock()

        asked = {} if settings.prefix is None else {"prefix": settings.prefix}
        training, held_out = read_texts(teacher.task, texts, settings)
        rows: Any = list(valid) if isinstance(valid, Iterator) else valid  # since both models read them
        teachers_scores = None if rows is None else teacher.scores_by_row(rows, **asked)
        wanted = answers(teacher.task, teacher.engine, held_out, **asked)
        course = Course(name, teacher, asked, training, held_out, wanted, wishes, settings, display)

        plan_student: Any = plan_encoder if isinstance(imitation, SoftTargets) else plan_translator
        plan = choose_precision(plan_student(course, imitation))
        source = {"task": teacher.task.name, "teacher": name, **asdict(wishes)}
        student = fit(plan, Place(folder, ranks, backend, display, source, None), callback)

        report = Report.of(course, imitation, student)
        if teachers_scores:
            report.add_scores(teachers_scores, student.scores_by_row(rows))
        write_json(folder.path / DISTILLATION, report.as_json())
        remove_shared(folder.path / CHECKPOINT)  # which is three times the student's size
        display.show(str(report))
        report.warn_if_poor()
    return student


def _check_unchanged(folder: Path, wishes: StudentOptions, settings: Settings) -> None:
    """The teacher and the texts are checked later, by the digest of what the student learns from."""
    saved = read_toml(folder / RUN)
    if "teacher" not in saved:
        raise InputError(f"the run in {folder} was started by train, so distil cannot resume it")
    for name, value in (asdict(wishes) | {"seed": settings.seed, "lr": settings.lr or saved["lr"]}).items():
        if saved.get(name) != value:
            before = f"{name} = {saved[name]}" if name in saved else f"no {name}"
            raise InputError(f"the run in {folder} has {before}: it resumes only with the same options")


def _checked_imitation(teacher: Pipeline, settings: Settings) -> Imitation:
    task = teacher.task
    if not task.reads_text:
        raise InputError("distil takes a model of texts, and this one reads other inputs")
    if (imitation := task.imitation()) is None:
        raise InputError(
            "distil takes a classifier, a scorer, a tagger, an embedder or a translator, and this "
            f"model's task is {task.name}"
        )
    if not hasattr(getattr(teacher.model, "embedding", None), "table"):
        raise InputError("distil needs a teacher with a table of tokens, as its embedding.table")
    if settings.prefix and isinstance(imitation, SoftTargets):
        raise InputError(f"in distil, prefix is for a translator, and this model's task is {task.name}")
    return imitation
