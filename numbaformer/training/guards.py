"""What protects a run: from a second run, from a request to stop, and from a size that cannot fit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from numbaformer.errors import InputError
from numbaformer.machine import check_fits, in_units
from numbaformer.models.sizes import weight_bytes
from numbaformer.nn import Config
from numbaformer.training.distributed.ranks import join
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings


@contextmanager
def sole_run(folder: Path) -> Iterator[None]:
    """The system holds the lock, so it ends with the process, however that dies."""
    try:
        held = FileLock(folder / ".numbaformer.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another run is training in {folder}: wait for it, or choose another --out"
        ) from None
    with held:
        yield


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM joins the list, and takes effect after the block. A second does at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, _frame: object) -> None:
        caught.append(number)
        restore()

    for number in usual:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
        raise KeyboardInterrupt  # the program's own handler returned, but the run is unfinished


def check_memory(config: Config, settings: Settings, train: Examples) -> None:
    """Refuse a run that cannot fit. The estimate is low, so that nothing which can is refused."""
    layers, ranks = config.encoder_layers + config.decoder_layers, join()
    model, batch = ranks.host_size * weight_bytes(config, layers), 0
    if settings.device == "cpu" and not settings.freeze:
        model *= 4  # a gradient and two moments for each
        usual = settings.batch_tokens or int((settings.batch_size or 1) * train.tokens.mean())
        tokens = min(int(train.tokens.sum()), usual) * ranks.host_size // ranks.size
        batch = 4 * tokens * layers * (2 * config.width + 2 * config.key_width + config.ffn_width)
    copies = "the model" if ranks.host_size == 1 else f"{ranks.host_size} ranks' models"
    check_fits(
        f"this run, with {in_units(model)} for {copies} and {in_units(batch)} for a batch,",
        model + batch,
        "try a smaller " + ("--preset, --width or --layers" if model > batch else "batch, with --accumulate"),
    )
