"""The settings of a training run. Each is a command-line option, a Python keyword and a TOML key."""

import difflib
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from numbaformer.errors import InputError
from numbaformer.files import write_whole

BUDGETS = ("epochs", "steps", "minutes")
_ALTERNATIVES = (BUDGETS, ("batch_size", "batch_tokens"))


def _setting(kind: type, wanted: str, holds: Callable[[Any], bool], default: object = None) -> Any:
    return field(default=default, metadata={"kind": kind, "wanted": wanted, "holds": holds})


def _whole(least: int, default: int | None = None) -> Any:
    return _setting(int, f"a whole number of at least {least}", lambda value: value >= least, default)


def _positive(default: float | None = None) -> Any:
    return _setting(float, "a number above 0", lambda value: 0 < value < math.inf, default)


def _share(default: float | None = None) -> Any:
    return _setting(float, "at least 0 and below 1", lambda value: 0 <= value < 1, default)


def _text(default: str | None = None) -> Any:
    return _setting(str, "text", bool, default)


def _flag() -> Any:
    return _setting(bool, "true or false", lambda value: True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is None is for the task to choose, from its preset and the data. docs/commands.md has each."""

    from_: str | None = _text()  # `from` on the command line and in TOML
    freeze: int | None = _whole(0)
    preset: str | None = _text()
    width: int | None = _whole(1)
    heads: int | None = _whole(1)
    ffn_width: int | None = _whole(1)
    layers: int | None = _whole(1)
    norm: str | None = _text()
    activation: str | None = _text()
    positions: str | None = _text()
    rms_norm: bool | None = _flag()
    dropout: float | None = _share()
    max_length: int | None = _whole(2)
    tokenizer: str | None = _text()
    vocab_size: int | None = _whole(1)

    epochs: int | None = _whole(1)
    steps: int | None = _whole(1)
    minutes: float | None = _positive()
    patience: int | None = _whole(1)
    save_every: int | None = _whole(1)

    lr: float | None = _positive()
    warmup: int | None = _whole(0)
    batch_size: int | None = _whole(1)
    batch_tokens: int | None = _whole(1)
    accumulate: int | None = _whole(1)
    balance: bool | None = _flag()
    label_smoothing: float | None = _share()
    weight_decay: float = _share(0.01)
    clip_norm: float = _positive(1.0)
    seed: int = _whole(0, default=0)

    device: str = _text("cpu")
    precision: str = _text("float32")
    threads: int | None = _whole(1)
    profile: bool | None = _flag()

    columns: str | None = _text()
    header: bool | None = _flag()
    encoding: str | None = _text()
    exact_labels: bool | None = _flag()

    def __post_init__(self) -> None:
        if isinstance(self.columns, list | tuple):
            object.__setattr__(self, "columns", ",".join(map(str, self.columns)))
        for setting in fields(self):
            value, kind = getattr(self, setting.name), setting.metadata["kind"]
            if value is None:
                continue
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            fits = isinstance(value, {int: Integral, float: Real}.get(kind, kind))
            if not fits or isinstance(value, bool) != (kind is bool) or not setting.metadata["holds"](value):
                raise InputError(f"{setting.name} must be {setting.metadata['wanted']}, not {value!r}")
            object.__setattr__(self, setting.name, kind(value))
        for group in _ALTERNATIVES:
            if len(given := [name for name in group if getattr(self, name) is not None]) > 1:
                raise InputError(f"give only one of {' and '.join(given)}")

    def updated(self, options: Mapping[str, Any]) -> Self:
        """A copy with the options that are not None. A new budget or batch limit replaces the old one."""
        values, options = (
            asdict(self),
            {"from_" if name == "from" else name: v for name, v in options.items()},
        )
        for name in options.keys() - values.keys():
            hints = difflib.get_close_matches(name, values, n=1)
            raise InputError(
                f"there is no setting {name!r}" + (f"; did you mean {hints[0]}?" if hints else "")
            )
        given = {name: value for name, value in options.items() if value is not None}
        for group in _ALTERNATIVES:
            if given.keys() & set(group):
                values.update(dict.fromkeys(group))
        return type(self)(**{**values, **given})

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which these fill whatever is still None."""
        return self.updated({name: value for name, value in defaults.items() if getattr(self, name) is None})


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's keys, which may be spelled with hyphens as the options are."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def write_toml(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values that are not None."""
    import tomli_w

    table = {name.rstrip("_"): value for name, value in values.items() if value is not None}
    write_whole(path, tomli_w.dumps(table).encode(errors="replace"))
