"""Pictures with a label or a score, or in pairs that match: a folder for each label, or a table of paths."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from numbaformer.data import doubts
from numbaformer.data.labels import label_key
from numbaformer.data.media import names_files, resolve_files
from numbaformer.data.pictures import PICTURES
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved
from numbaformer.data.roles import Role, Schema, Shape
from numbaformer.data.sources import Data, Reading, paths_of
from numbaformer.data.table import CellError
from numbaformer.errors import InputError
from numbaformer.tasks.schemas.labelled import LABEL, Labelled, label_roles, labelled_rows
from numbaformer.tasks.schemas.matched import Matched, with_one_label
from numbaformer.tasks.schemas.scored import SCORE, Scored, scored_rows

_ADVICE = "give a folder that has a folder for each label, or a table with a column of paths"
_AS_SPELLED = str  # a path, unlike a text, must not have its accents composed


def read_labelled_pictures(
    data: Data, reading: Reading, report: LoadReport, known: Sequence[str] = ()
) -> Iterator[Labelled]:
    keys = set(map(label_key, known))

    def schema_for(file: Role) -> Schema:
        shapes = [Shape((file, label), doubts.OF_LABELS) for label in label_roles(keys)]
        return Schema(shapes, "FILE,LABEL (or for LABEL, several columns of 0 and 1)")

    return labelled_rows(_resolved(data, schema_for, reading, report, keys), data, report, _AS_SPELLED)


def read_scored_pictures(data: Data, reading: Reading, report: LoadReport) -> Iterator[Scored]:
    def schema_for(file: Role) -> Schema:
        return Schema([Shape((file, SCORE), doubts.OF_LABELS)], "FILE,SCORE")

    return scored_rows(_resolved(data, schema_for, reading, report), report, _AS_SPELLED)


def read_matched_pictures(data: Data, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    resolved = _resolved(data, _matched_schema, reading, report)
    if "score" in resolved.binding.columns:
        return scored_rows(resolved, report, _AS_SPELLED)
    if "label" in resolved.binding.columns:
        return with_one_label(labelled_rows(resolved, data, report, _AS_SPELLED), report)
    return _matching(resolved, report)


def _matched_schema(file: Role) -> Schema:
    assert file.find
    find = file.find

    def beside_others(name: str, called: str) -> Role:
        """Columns of paths look alike, so their names tell them apart, or else their places."""
        return Role(name, (called,), file.read, suits=lambda column: bool(find([column])))

    first = beside_others("first", "query|anchor")
    match = beside_others("match", "pos(itive)?|match")
    negative = beside_others("negative", "neg(ative)?")
    label = LABEL._replace(find=lambda columns: [each for each in columns if not find([each])])
    of_pairs = doubts.labels_pairs, *doubts.OF_TEXTS
    shapes = [
        Shape((first, match, SCORE), doubts.OF_TEXTS),
        Shape((first, match, negative), of_pairs),
        Shape((file, label._replace(suits=lambda column: not find([column]))), doubts.OF_LABELS),
        Shape((first, match), of_pairs),
    ]
    return Schema(shapes, "FILE,LABEL or FILE,MATCH or FILE,MATCH,NEGATIVE or FILE,FILE,SCORE")


def _matching(resolved: Resolved, report: LoadReport) -> Iterator[Matched]:
    for row, paths in resolved.rows:
        report.rows += 1
        if not all(paths):
            raise CellError("a blank cell in place of a picture").at(row, resolved.table.origin)
        yield tuple(paths), None, row.number


def _resolved(
    data: Data,
    schema_for: Callable[[Role], Schema],
    reading: Reading,
    report: LoadReport,
    labels: Collection[str] = (),
) -> Resolved:
    for folder in filter(Path.is_dir, map(Path, paths_of(data) or ())):
        if not any(each.is_dir() or each.stem == "metadata" for each in folder.iterdir()):
            raise InputError(f"{folder} has no subfolders and no metadata.csv: {_ADVICE}")
    try:
        return resolve_files(data, PICTURES, schema_for, reading, report, labels, report.objects)
    except InputError as error:
        if names_files(data, PICTURES, reading):
            raise
        raise InputError(f"{error}. This model reads pictures: {_ADVICE}") from None
