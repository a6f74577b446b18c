"""Planning the run of a translator's student, which is trained on what its teacher writes."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np

from numbaformer.data.spool import in_blocks
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.truncation import room
from numbaformer.pipeline.distillation.course import Course, Student, answers
from numbaformer.pipeline.hyperparameters import choose_hyperparameters
from numbaformer.pipeline.job import TrainingRequest, make_job
from numbaformer.pipeline.plan import Plan, build
from numbaformer.pipeline.tokenising import encode, read
from numbaformer.recipes.imitation import WrittenAnswers
from numbaformer.recipes.student_options import TEACHER
from numbaformer.tasks.base import LoadedModel
from numbaformer.training.settings import Settings

_SOURCES_AT_ONCE = 1024
_ENOUGH_SOURCES = 25_000
_FEWEST_SOURCES = 10_000  # fewer are made up to this with edited copies
_MOST_COPIES = 3  # of a source
_TUNING_LR, _TUNING_EPOCHS = 1e-3, 5  # with the teacher's layers, of width 512
_SCRATCH_EPOCHS = 20


def plan_translator(course: Course, imitation: WrittenAnswers) -> Plan:
    teacher = course.teacher
    course.warn_if_few(_ENOUGH_SOURCES)
    sources = course.texts + _edited_copies(course)
    targets = _teachers_answers(course, sources)

    prefix = course.settings.prefix or getattr(teacher.task, "prefix", "")
    needed = imitation.ids_in(targets).union(*teacher.tokenizer.encode_batch([prefix + s for s in sources]))
    student = course.design(needed)
    settings = replace(course.settings, columns="source,target", header=None, encoding=None, delimiter=None)
    if student.shape.start == TEACHER:
        model, blueprint = course.cut_down(student)
        base = LoadedModel(course.name, student.task, model, blueprint.origin, None)
        settings = _tuning(settings, student, course.name)
    else:
        base, settings = None, _from_scratch(settings, student)

    # From here on it is a run like any other.
    kind = type(teacher.task)
    pairs = {"source": sources, "target": targets}
    held_out = {"source": course.held_out, "target": course.wanted}
    job = make_job(TrainingRequest(kind, pairs, held_out, settings), None, base)
    encoded = encode(kind, job, read(kind, job))
    plan = build(job, encoded, choose_hyperparameters(job, encoded))
    return plan._replace(task=replace(plan.task, columns=teacher.task.columns))


def _edited_copies(course: Course) -> list[str]:
    task, texts, count = course.teacher.task, course.texts, course.wishes.copies
    if count is None:
        count = min(_MOST_COPIES * len(texts), _FEWEST_SOURCES - len(texts) - len(course.held_out))
    rows = [[ids] for ids in task.tokenizer.encode_batch(texts, special_tokens=False) if ids]
    if count <= 0 or not rows:
        return []
    augmenter = course.augmenter(rows, task, np.arange(task.tokenizer.vocab_size))
    limit = room(task) // 2  # which leaves room for a prefix, and for other cuts between the tokens
    copies = (task.tokenizer.decode(ids[:limit]).strip() for [ids] in islice(augmenter, count))
    return [text for text in copies if text]


def _teachers_answers(course: Course, sources: list[str]) -> list[str]:
    engine, written = NativeEngine(course.teacher.model, course.precision), list[str]()
    with course.display as display:
        for block in in_blocks(sources, _SOURCES_AT_ONCE):
            written += answers(course.teacher.task, engine, block, **course.asked)
            display.share("The teacher is answering", len(written) / len(sources))
    return written


def _tuning(settings: Settings, student: Student, teacher: str) -> Settings:
    """Its layers have lost their neighbours, so they must move further than in fine-tuning."""
    lr = _TUNING_LR * math.sqrt(512 / max(512, student.shape.config.width))
    settings = settings.with_defaults(from_=teacher, lr=float(f"{lr:.2g}"), label_smoothing=0.0)
    return settings if settings.has_budget else replace(settings, epochs=_TUNING_EPOCHS)


def _from_scratch(settings: Settings, student: Student) -> Settings:
    """It learns a vocabulary of its own, and has no need of the teacher's prefix."""
    config = student.shape.config
    shape = {name: getattr(config, name) for name in ("width", "heads", "ffn_width", "decoder_layers")}
    settings = replace(settings, prefix=None, layers=config.encoder_layers, **shape)
    return settings if settings.has_budget else replace(settings, epochs=_SCRATCH_EPOCHS)
