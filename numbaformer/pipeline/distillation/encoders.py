"""Planning the run of an encoder's student. `recipes/distillation.py` has what it learns."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import numpy as np

from numbaformer.inference.truncation import cut_to_fit, room, with_special_tokens
from numbaformer.models import Tagger
from numbaformer.pipeline.blueprint import Blueprint
from numbaformer.pipeline.distillation.course import Course, Student, answers
from numbaformer.pipeline.distillation.scope import StudentsScope
from numbaformer.pipeline.distillation.texts import as_row
from numbaformer.pipeline.plan import Plan
from numbaformer.recipes.augmentation import Ids
from numbaformer.recipes.base import Recipe, Setup
from numbaformer.recipes.comparison import texts_between
from numbaformer.recipes.distillation import Lessons, StudentLoss, Teacher
from numbaformer.recipes.imitation import SoftTargets
from numbaformer.recipes.student_options import SCRATCH, TEACHER
from numbaformer.tasks.base import Dataset, Engine, Task
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

_MOST_COPIES = 40  # of a text. More would show little that is new
_MOST_NUMBERS = 1 << 28  # of the teacher's embeddings and outputs, which are held in 16 bits
_TEXTS_A_LABEL = 20


class Regime(NamedTuple):
    """How a student learns."""

    tokens: int  # that the teacher answers for, unless the texts have more
    epochs: int
    batch_tokens: int
    lr: float  # for a width of 128
    enough_texts: int


_REGIMES = {
    TEACHER: Regime(250_000, epochs=2, batch_tokens=512, lr=2.4e-3, enough_texts=1000),
    SCRATCH: Regime(600_000, epochs=4, batch_tokens=512, lr=5e-3, enough_texts=2000),
}


def plan_encoder(course: Course, imitation: SoftTargets) -> Plan:
    needed = chain.from_iterable(_sequences(course.teacher.task, course.texts, imitation))
    student = course.design(set(needed))
    task, config, regime = student.task, student.shape.config, _REGIMES[student.shape.start]
    course.warn_if_few(max(regime.enough_texts, _TEXTS_A_LABEL * len(task.label_names)))

    real = _sequences(task, course.texts, imitation)
    inputs = _within_memory(real + _edited_copies(course, student, real, regime), student)
    if len(inputs) < len(real):
        log.warning(f"The student learns from a sample of {len(inputs):,} texts, which bounds the memory.")

    encoder: Any = course.teacher.model
    if student.shape.start == TEACHER:
        teacher = Teacher(encoder, course.precision, imitation, student.kept, inputs)
        model, blueprint = course.cut_down(student)
        teacher.start_shallow(model)
    else:
        teacher = Teacher(encoder, course.precision, imitation, student.kept, inputs, config.width)
        blueprint = Blueprint(config)
        model = blueprint.build(task, course.settings.seed)
        teacher.start_narrow(model, task.tokenizer)
    with course.display as display:
        train = teacher.examples(inputs, partial(display.share, "The teacher is answering"))
    valid = teacher.examples(_sequences(task, course.held_out, imitation))

    def selection_metric(engine: Engine) -> ValidationResult:
        """Few texts are held out, so the last model is kept whatever its score."""
        score = imitation.agreement(course.wanted, answers(task, engine, course.held_out))
        return ValidationResult(imitation.measure, score, math.inf, teacher.scale, teacher.shift)

    loss, texts = StudentLoss(imitation, teacher.variance), min(len(real), len(inputs))
    amount = f"{texts:,} texts and {len(inputs) - texts:,} edited copies"
    recipe = StudentsScope(course) if course.teacher.task.known_scope else Recipe()
    dataset = Dataset(train, valid, amount, task.shown(inputs[-1]), selection_metric, loss, recipe)
    setup = Setup(
        train=train,
        valid=valid,
        loss=loss,
        tokenizer=task.tokenizer,
        labels=task.label_names,
        texts_at_once=task.texts_at_once,
        base=None,
        is_own_model=False,
        resumes=False,
        may_hold_out=True,
        is_valid_given=False,
    )
    notes = [
        f"It keeps {config.vocab_size:,} of the teacher's {course.teacher.tokenizer.vocab_size:,} tokens, "
        f"and learns from {amount}, such as: {dataset.example}"
    ]
    settings = _hyperparameters(course.settings, regime, train, config.width)
    return Plan(task, model, blueprint, dataset, settings, notes, setup)


def _sequences(task: Task, texts: Sequence[Any], imitation: SoftTargets) -> list[Ids]:
    rows = []
    for text, prefix in zip(texts, cycle(imitation.prefixes)):
        first, *others = as_row(text)
        rows.append([prefix + first, *others])
    return cut_to_fit(task, rows, imitation.truncation_side)[0]


def _edited_copies(course: Course, student: Student, real: list[Ids], regime: Regime) -> list[Ids]:
    task, count = student.task, course.wishes.copies
    if count is None:
        missing = regime.tokens / sum(map(len, real)) - 1
        count = int(len(real) * min(_MOST_COPIES, missing))
    marks = set(task.tokenizer.add_special_tokens([], [])[0])
    rows = [texts for ids in real if (texts := texts_between(ids, marks))]
    if count <= 0 or not rows:
        return []

    limits = {texts: room(task, texts) // texts for texts in set(map(len, rows))}
    copies = []
    for texts in islice(course.augmenter(rows, task, student.kept), count):
        copies.append(with_special_tokens(task, [text[: limits[len(texts)]] for text in texts]))
    return copies


def _within_memory(sequences: list[Ids], student: Student) -> list[Ids]:
    """The first sequences, as far as the teacher's answers for them can be held."""
    tokens = np.array(list(map(len, sequences)))
    outputs = tokens if issubclass(student.task.model_class, Tagger) else 1
    numbers = tokens * student.shape.config.width + outputs * len(student.task.label_names)
    return sequences[: np.searchsorted(numbers.cumsum(), _MOST_NUMBERS, "right")]


def _hyperparameters(settings: Settings, regime: Regime, train: Lessons, width: int) -> Settings:
    lr = float(f"{regime.lr * 128 / max(128, width):.2g}")
    batch_tokens = max(regime.batch_tokens, 4 * int(train.tokens.mean()))
    settings = settings.with_defaults(lr=lr, batch_tokens=batch_tokens, weight_decay=0.01, hold=0.2)
    if not settings.has_budget:
        settings = replace(settings, epochs=regime.epochs)
    steps = settings.planned_steps(train.steps_per_epoch(settings))
    return replace(settings, warmup=min(100, steps // 10) if steps else 100)
