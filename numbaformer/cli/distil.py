"""`numbaformer distil`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from numbaformer.cli.options import declared, option, with_options
from numbaformer.recipes.student_options import SHARED, StudentOptions
from numbaformer.training.settings import Settings


@with_options(declared(StudentOptions), declared(Settings, *SHARED))
def distil(
    teacher: Annotated[
        str, typer.Argument(metavar="TEACHER", help="A folder that train wrote, or a Hugging Face model.")
    ],
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE", help="Texts like those that the student will meet, as predict reads them."
        ),
    ],
    out: Annotated[Path, option("DIR", "The folder for the student. It must not hold a model already.")],
    valid: Annotated[
        list[Path] | None, option("FILE...", "Score both models on this labelled data. [default: none]")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue a stopped run, given the same options.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
    **options: Any,
) -> None:
    """Make a small, fast student of a model, from texts with no labels.

    It ends by comparing the two models' answers, sizes and speeds.
    """
    from numbaformer import pipeline

    pipeline.distil(
        teacher, files, out=out, valid=valid or None, resume=resume, overwrite=overwrite, **options
    )
