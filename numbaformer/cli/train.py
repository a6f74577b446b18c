"""`numbaformer train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from numbaformer.cli.options import declared, option, with_options
from numbaformer.training.settings import Settings


class ValidCommand(TyperCommand):
    """Reads `--valid a b` as `--valid a --valid b`: the parser gives an option a fixed count of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            follows_a_value = spread[-2:-1] == ["--valid"] or (spread and spread[-1].startswith("--valid="))
            spread += ["--valid", word] if follows_a_value and not word.startswith("-") else [word]
        return super().parse_args(ctx, spread)


class TrainCommand(ValidCommand):
    """`train --help` lists the tasks, and `train TASK --help` only the options that apply to that one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"--help", "-h"} & set(args):
            from numbaformer.tasks import all_tasks, get_task

            *others, last = sorted(kind.name for kind in all_tasks())
            task: Any = self.params[0]
            task.help = f"{', '.join(others)} or {last}."
            if not args[0].startswith("-"):
                kind = get_task(args[0])
                kinds = kind, *kind.variants()
                self.params = [each for each in self.params if any(k.takes(each.name or "") for k in kinds)]
        return super().parse_args(ctx, args)


@with_options(declared(Settings))
def train(
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to learn.")],
    out: Annotated[Path, option("DIR", "The folder for the model. It must not hold one already.")],
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="Tables; or two line-aligned files, CoNLL or plain text. [default: --config's]",
        ),
    ] = None,
    valid: Annotated[list[Path] | None, option("FILE...", "Validation data. [default: 5% held out]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, or start it.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out, once the new one can start.")
    ] = False,
    config: Annotated[
        Path | None, option("TOML", "Read options from a file, such as a run.toml. [default: none]")
    ] = None,
    **options: Any,
) -> None:
    """Train a model on your files.

    The run's run.toml records what was chosen from the preset and the data.
    """
    from numbaformer import pipeline
    from numbaformer.training.distributed.ranks import join

    ranks = join()
    try:
        run: dict[str, Any] = {"out": out, "config": config, "resume": resume, "overwrite": overwrite}
        pipeline.train(task, data or None, valid=valid or None, **run, **options)
    except Exception:
        if ranks.rank:  # every rank has the error, and rank 0 prints it
            raise typer.Exit(1) from None
        raise
