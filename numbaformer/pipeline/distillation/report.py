"""A student beside its teacher: how far they agree, how large they are, and how fast."""

import logging
import time
from dataclasses import dataclass
from typing import Any, Self

from numbaformer.pipeline.comparison import in_words, with_differences
from numbaformer.pipeline.distillation.course import Course, answers
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.recipes.imitation import Imitation

log = logging.getLogger(__name__)

_ROUNDS = 3
_ROUND_SECONDS = 1.5  # a slow teacher is timed on only as many texts as take about this long
_FIRST_TEXTS = 16
_SPEED = "texts_a_second"


@dataclass
class Report:
    imitation: Imitation
    agreement: float
    texts: int  # held out, on which that was measured
    teacher: dict[str, float]
    student: dict[str, float]
    difference: dict[str, Any] | None = None  # between their scores on labelled rows

    @classmethod
    def of(cls, course: Course, imitation: Imitation, student: Pipeline) -> Self:
        found = answers(student.task, student.engine, course.held_out)
        sides = [
            {"megabytes": _megabytes(pipe), _SPEED: speed}
            for pipe, speed in zip((course.teacher, student), _speeds(course, student), strict=True)
        ]
        return cls(imitation, imitation.agreement(course.wanted, found), len(found), sides[0], sides[1])

    def add_scores(self, teachers: dict[str, Any], students: dict[str, Any]) -> None:
        """From each model's `scores_by_row`."""
        with_differences([teachers, students])
        names = [name for name, value in teachers.items() if isinstance(value, float)]
        self.teacher = {name: teachers[name] for name in names} | self.teacher
        self.student = {name: students[name] for name in names} | self.student
        self.difference = students.get("difference")

    @property
    def speedup(self) -> float:
        return self.student[_SPEED] / self.teacher[_SPEED]

    def as_json(self) -> dict[str, Any]:
        return {
            "agreement": {"measure": self.imitation.measure, "value": self.agreement, "texts": self.texts},
            "speedup": self.speedup,
            "teacher": self.teacher,
            "student": self.student,
            "difference": self.difference,
        }

    def __str__(self) -> str:
        lines = [f"{'':<16}{'teacher':>10}{'student':>10}"]
        for name in self.teacher:
            title, form = ("texts a second", ">10,.0f") if name == _SPEED else (name, ">10,.2f")
            lines.append(f"{title:<16}{self.teacher[name]:{form}}{self.student[name]:{form}}")
        lines.append(
            f"The student is {self.speedup:.1f} times as fast. Against the teacher's answers for "
            f"{self.texts:,} held-out texts, its {self.imitation.measure} is {self.agreement:.1f}."
        )
        if self.difference:
            lines.append(f"On the labelled data: {in_words(self.difference)}.")
        return "\n".join(lines)

    def warn_if_poor(self) -> None:
        if not self.agreement >= self.imitation.fair:
            log.warning(
                "The student often differs from its teacher. Give more texts, more --copies or --epochs, "
                "or a lower --speedup."
            )


def _speeds(course: Course, student: Pipeline) -> list[float]:
    """Texts a second, from text to answer. The two take turns, so that other work slows both."""

    def seconds(pipe: Pipeline, count: int, **options: Any) -> float:
        start = time.perf_counter()
        answers(pipe.task, pipe.engine, course.held_out[:count], **options)
        return time.perf_counter() - start

    first = seconds(course.teacher, _FIRST_TEXTS, **course.asked)
    count = min(len(course.held_out), _FIRST_TEXTS * max(1, int(_ROUND_SECONDS / first)))
    teachers, students = [], []
    for _ in range(_ROUNDS):
        teachers.append(seconds(course.teacher, count, **course.asked))
        students.append(seconds(student, count))
    return [count / min(teachers), count / min(students)]


def _megabytes(pipe: Pipeline) -> float:
    """Of its weights, in float32."""
    return 4e-6 * sum(parameter.size for parameter in pipe.model.parameters().values())
