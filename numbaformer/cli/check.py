"""`numbaformer check`."""

import sys
from typing import Annotated, Any

import typer

from numbaformer.cli.options import COMPUTING, given, with_options


@with_options(COMPUTING)
def check(
    examples: Annotated[int, typer.Option(metavar="N", min=1, help="Random cases for each kernel.")] = 25,
    **options: Any,
) -> None:
    """Test every kernel on this machine against the float64 reference."""
    from numbaformer.kernels import get_backend
    from numbaformer.testing import check_kernels

    backend = get_backend(**given(**options))
    print(f"Checking {backend.device} in {backend.precision}. Kernels compile on first use.", file=sys.stderr)
    print(f"{'kernel':<28}{'worst error':>12}{'bound':>10}")
    failed = []
    for name, error, bound, passed in check_kernels(backend, examples):
        print(f"{name:<28}{error:>12.1e}{bound:>10.1e}  {'ok' if passed else 'FAILED'}", flush=True)
        if not passed:
            failed.append(name)
    if failed:
        print(f"Error: these kernels disagree with the reference: {', '.join(failed)}", file=sys.stderr)
        raise typer.Exit(1)
