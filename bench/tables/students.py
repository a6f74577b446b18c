"""The table of students, beside their teachers and other small models."""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any

from bench.tables.results import Results, number, span, with_spread

STUDENTS_JOBS = {
    "banking77": "Banking77, accuracy",
    "sst2": "SST-2, accuracy",
    "sick": "SICK, Spearman",
    "multi30k": "Multi30k, BLEU",
}
STUDENTS_SIDES = {
    "teacher": "Teacher",
    "student": "Student",
    "student-int8": "Student, int8 ONNX",
    "setfit": "SetFit",
    "model2vec": "model2vec",
    "tfidf": "TF-IDF, with characters",
    "tfidf-words": "TF-IDF of words",
}


def small_models(results: Results) -> Iterator[Any]:
    yield "Job", "Model", "Score", "Seeds", "MB", "Texts a second", "Over the teacher"
    for job, title in STUDENTS_JOBS.items():
        found = results.latest("students", job)
        teachers = median(found["teacher"]["texts_a_second"])
        for side in filter(found.__contains__, STUDENTS_SIDES):
            scores, speeds = list(found[side]["scores"].values()), found[side]["texts_a_second"]
            score = f"{mean(scores):.1f}" + (f" ({span(scores, '.1f')})" if len(scores) > 1 else "")
            figures = len(scores), number(found[side]["mb"]), with_spread(speeds)
            first = title if side == "teacher" else ""
            yield first, STUDENTS_SIDES[side], score, *figures, f"{median(speeds) / teachers:.1f}×"
