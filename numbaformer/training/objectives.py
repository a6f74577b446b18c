"""Other names for what the tasks import from here."""

from numbaformer.training.problem_types import OneLabel, SeveralLabels
from numbaformer.training.problem_types import ProblemType as Objective
from numbaformer.training.problem_types import Regression as Number
from numbaformer.training.statistics import correlation_error, standard_error
from numbaformer.training.validation import ValidationResult as Verdict

__all__ = [
    "Number",
    "Objective",
    "OneLabel",
    "SeveralLabels",
    "Verdict",
    "correlation_error",
    "standard_error",
]
