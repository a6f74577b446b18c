"""What the students of encoders and of translators share: their vocabulary, their shape and their start."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaformer.core.module import UNFILLED
from numbaformer.core.roles import Translates
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.pipeline.blueprint import Blueprint
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.recipes.augmentation import Augmenter, Ids
from numbaformer.recipes.student import Shape, choose_shape, students_origin, take_from_teacher
from numbaformer.recipes.student_options import SCRATCH, TEACHER, StudentOptions
from numbaformer.tasks import embedder_of
from numbaformer.tasks.base import Engine, Task
from numbaformer.text.pruning import choose_tokens, with_only
from numbaformer.training.display import Display
from numbaformer.training.problem_types import Array
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_SPARE_TOKENS = 1.8  # the vocabulary's size, over the count of the tokens that the texts use
_SMALLEST_VOCABULARY = 4000


class Student(NamedTuple):
    task: Task
    shape: Shape
    kept: Array  # the teacher's id for each of its tokens


class Course(NamedTuple):
    """What `distil` was given."""

    name: str  # of the teacher
    teacher: Pipeline
    asked: dict[str, Any]  # the options with which it answers
    texts: list[Any]  # in a random order
    held_out: list[Any]
    wanted: list[Any]  # its answers for those
    wishes: StudentOptions
    settings: Settings
    display: Display

    @property
    def precision(self) -> str:
        """Of the teacher's answers for the texts, which take much of the run. 8 bits change them little."""
        own: str = getattr(self.teacher.engine, "precision", "float32")
        if own != "float32" or self.settings.precision == "float32":
            return own
        return "int8" if self.teacher.model.device == "cpu" and get_backend("cpu").has_quick_int8 else own

    def design(self, needed: set[int]) -> Student:
        """A student whose vocabulary has the `needed` tokens of the teacher's."""
        teacher, speedup = self.teacher, self.wishes.speedup
        size = max(_SMALLEST_VOCABULARY, int(_SPARE_TOKENS * len(needed)))
        kept = choose_tokens(teacher.tokenizer, needed, size)
        task = teacher.task.for_student(with_only(teacher.tokenizer, kept), kept.tolist())
        translates = isinstance(teacher.model, Translates)
        shape = choose_shape(teacher.model.config, len(kept), speedup, self._start(), translates)
        self.display.note(
            f"Read {len(self.texts) + len(self.held_out):,} different texts, and held out "
            f"{len(self.held_out):,}. The student has {shape}."
        )
        if not shape.reaches(speedup):
            log.warning(
                f"No such student is {speedup:g} times as fast as this teacher. The smallest is trained, "
                f"which should be about {shape.speedup:.1f} times as fast."
            )
        return Student(task, shape, kept)

    def _start(self) -> str | None:
        """Only a teacher that its configuration describes can be cut down."""
        blueprint, start = self.teacher._blueprint, self.wishes.start
        try:
            blueprint._replace(builder=None).check_builds(self.teacher.task, self.teacher.model)
        except InputError:
            if start == TEACHER:
                raise InputError(
                    "a student cannot keep layers of your own, or LoRA's: give an adapter's folder as the "
                    "teacher, or --start scratch"
                ) from None
            return SCRATCH
        return start

    def cut_down(self, student: Student) -> tuple[Model, Blueprint]:
        """The student's model, with the teacher's weights."""
        config, origin = student.shape.config, self.teacher._blueprint.origin
        blueprint = Blueprint(config, origin and students_origin(origin, config, student.kept))
        model = blueprint.build(student.task, UNFILLED)
        take_from_teacher(model, self.teacher.model, student.kept)
        return model, blueprint

    def augmenter(self, rows: Sequence[Sequence[Ids]], task: Task, kept: Array) -> Augmenter:
        """For `rows` in the ids of a `task`, whose token `i` is the teacher's `kept[i]`."""
        model: Any = self.teacher.model
        tokenizer, rng = task.tokenizer, np.random.default_rng([self.settings.seed, 8])
        special = [*tokenizer.special_tokens.values(), *tokenizer.add_special_tokens([], [])[0]]
        return Augmenter(rows, model.embedding.table.numpy()[kept], special, rng)

    def warn_if_few(self, enough: int) -> None:
        if (count := len(self.texts) + len(self.held_out)) < enough:
            log.warning(
                f"{count:,} texts are too few for this student to match its teacher, which takes "
                f"{enough:,} or more. Give more texts, which need no labels, or a lower --speedup."
            )


def answers(task: Task, engine: Engine, texts: Sequence[Any], **options: Any) -> list[Any]:
    """What `predict` or `embed` gives, with no warnings."""
    lines = range(1, len(texts) + 1)
    if task.pooler:
        found = embedder_of(task).details(engine, texts, lines)
    else:
        found = task.predict_briefly(engine, texts, lines, **options)
    return [each["prediction"] for each in found]
