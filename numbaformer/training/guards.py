"""What protects a run: from a request to stop, and from a size that cannot fit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numbaformer.machine import check_fits, in_units, memory_size
from numbaformer.models.sizes import token_bytes, weight_bytes
from numbaformer.nn import Config
from numbaformer.training.distributed.ranks import join
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM joins the list, and takes effect after the block. A second does at once."""
    caught: list[int] = []
    with _on_first_signal(caught.append):
        yield caught
    if caught:
        _take_effect(caught[0])


@contextmanager
def announced_signals(announce: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C or SIGTERM takes effect at once, after a call of `announce`."""

    def stop(number: int) -> None:
        announce()
        _take_effect(number)

    with _on_first_signal(stop):
        yield


def _take_effect(number: int) -> None:
    signal.raise_signal(number)
    raise KeyboardInterrupt  # the program's own handler returned, but the run is unfinished


@contextmanager
def _on_first_signal(act: Callable[[int], None]) -> Iterator[None]:
    """The usual handlers are back before `act` is called."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, _frame: object) -> None:
        restore()
        act(number)

    for number in usual:
        signal.signal(number, catch)
    try:
        yield
    finally:
        restore()


def check_memory(config: Config, settings: Settings, train: Examples, is_narrow: bool) -> None:
    """Refuse a run that cannot fit, and say what would. The estimate is low, so none that can is refused.

    If the model `is_narrow`, its frozen weights take half their room until LoRA's adapters are merged.
    """
    layers, ranks, memory = config.encoder_layers + config.decoder_layers, join(), memory_size()
    weights, each_token = ranks.host_size * weight_bytes(config, layers), token_bytes(config)
    model, batch, longest = weights, 0, int(train.tokens.max())
    if settings.device == "cpu":
        depth = max(config.encoder_layers, config.decoder_layers)
        trained = 0.0 if settings.lora else 1 - (settings.freeze or 0) / depth
        model += int(3 * weights * trained**2)  # a gradient and two moments for each
        usual = settings.batch_tokens or (settings.batch_size or 1) * train.tokens.mean()
        unshared = min(train.tokens.sum(), usual) * (1 - train.shared / train.tokens.mean())
        tokens = max(longest, int(unshared) * ranks.host_size // ranks.size)
        batch = 0 if settings.freeze else tokens * each_token
        if is_narrow and weights < memory:
            model //= 2
    elif is_narrow:  # it is on the GPU already
        return

    def smaller_batch(room: int) -> str:
        """Half of what is left over allows for the estimate being low."""
        tokens = room // 2 // each_token
        advice = f"--batch-tokens {tokens} with --accumulate"
        return f"{advice} and --max-length {tokens}" if tokens < longest else advice

    least = 64 * each_token
    if model + least < memory:
        advice = f"a smaller batch would fit: {smaller_batch(memory - model)}"
    elif settings.from_ and not settings.lora and weights + least < memory:
        rest = "" if weights + 2 * batch < memory else f", with {smaller_batch(memory - weights)}"
        advice = f"--lora 8 would fit{rest}, since its model needs only {in_units(weights)}"
    else:
        most = f"{memory / 2 / model * weights / 4e6 / ranks.host_size:,.0f}M weights would fit"
        advice = f"try a smaller {'model' if settings.from_ else '--preset, --width or --layers'}: {most}"
    copies = "the model" if ranks.host_size == 1 else f"{ranks.host_size} ranks' models"
    what = f"this run, with {in_units(model)} for {copies} and {in_units(batch)} for a batch,"
    check_fits(what, model + batch, advice)
