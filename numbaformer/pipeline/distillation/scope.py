"""A classifier's student gets a scope of its own, since its features are not its teacher's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.scope import IN_SCOPE
from numbaformer.pipeline.distillation.course import Course
from numbaformer.recipes.base import Recipe, Setup
from numbaformer.recipes.findings import Findings
from numbaformer.recipes.imitation import Flags
from numbaformer.recipes.out_of_scope import fit_scope
from numbaformer.tasks.base import Prediction
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import OneLabel, SeveralLabels
from numbaformer.training.settings import Settings

_MOST_TOKENS = 60_000  # of the texts that the teacher is asked about again


class StudentsScope(Recipe):
    """It is fitted on the texts that are in the teacher's scope, and rejects as many as the teacher does."""

    def __init__(self, course: Course) -> None:
        self.course = course

    def finish(self, model: Any, settings: Settings, setup: Setup, findings: Findings) -> dict[str, Any]:
        """The real texts are the first of the training examples."""
        course, labels = self.course, list(setup.labels)
        count = 1 + int(np.searchsorted(setup.train.tokens[:-1].cumsum(), _MOST_TOKENS))
        found = self._teachers(course.texts[:count])
        rows = np.flatnonzero([each[IN_SCOPE] >= 0.5 for each in found])
        kept = float(np.mean([each[IN_SCOPE] >= 0.5 for each in self._teachers(course.held_out)]))
        if not len(rows) or not kept:
            return {}

        given = [found[row]["prediction"] for row in rows]
        if has_several := isinstance(course.teacher.task.imitation(), Flags):
            targets: list[Any] = [list(map(labels.index, names)) for names in given]
        else:
            targets = list(map(labels.index, given))
        chosen = setup.train.among(rows)
        learned = Examples(chosen.inputs, targets, chosen.predictions, chosen.tokens)
        problem_type = (SeveralLabels if has_several else OneLabel)(len(labels))
        scope = fit_scope(model, learned, setup.valid.inputs, problem_type, kept)
        return {"scope": scope and scope.stored()}

    def _teachers(self, texts: Sequence[Any]) -> list[Prediction]:
        teacher = self.course.teacher
        engine = NativeEngine(teacher.model, self.course.precision)
        return teacher.task.predict(engine, texts, range(1, len(texts) + 1), truncate=True)
