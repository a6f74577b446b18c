"""From a kernel's Python to something that can be launched, by way of a cache of PTX on disk."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

from numba.misc.appdirs import AppDirs

from numbaformer.errors import DeviceError, InputError
from numbaformer.files import write_whole
from numbaformer.kernels.announcing import announce
from numbaformer.kernels.cuda.runtime.driver import entry_name
from numbaformer.kernels.cuda.runtime.jit import compile_ptx, nvvm_version
from numbaformer.kernels.cuda.runtime.memory import Memory
from numbaformer.kernels.cuda.simd.pointer import Matrix
from numbaformer.kernels.cuda.simd.threads import BLOCK
from numbaformer.kernels.cuda.simd.tile import ADDRESS, FLOAT, INT, Tile

# A kernel's parameters are these matrices, `int`, `float`, or named tuples of them.
Activations: TypeAlias = Annotated[Matrix, "activations"]
Floats: TypeAlias = Annotated[Matrix, "float32"]
Halves: TypeAlias = Annotated[Matrix, "bfloat16"]
Integers: TypeAlias = Annotated[Matrix, "int32"]

_AMPERE, _HOPPER = (8, 0), (9, 0)


class Variant(NamedTuple):
    """What every kernel is compiled for."""

    precision: str
    capability: tuple[int, int]
    aligned: bool  # whether all rows start and end on multiples of 8 elements, for 16-byte accesses

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    @property
    def is_turing(self) -> bool:
        return self.capability < _AMPERE

    @property
    def has_warp_groups(self) -> bool:
        return self.capability == _HOPPER and self.precision == "bfloat16"


class Kernel(NamedTuple):
    function: Callable[..., None]
    threads: int = BLOCK
    shared_bytes: int = 0
    resident: int = 1  # blocks that must fit on a multiprocessor together, which caps their registers
    warp_groups: bool = False  # whether it uses Hopper's own instructions


Definition: TypeAlias = Callable[..., Kernel]
"""Makes a kernel from a variant and any further compile-time choices."""


def _examples(holder: Any, variant: Variant) -> Iterator[Any]:
    """A value of the right type for each of a function's parameters, or a named tuple's fields."""
    for name, hint in get_type_hints(holder, include_extras=True).items():
        if hint in (int, float):
            yield Tile((INT if hint is int else FLOAT)(0))
        elif hasattr(hint, "__metadata__"):
            dtype = hint.__metadata__[0].replace("activations", variant.dtype)
            yield Matrix(Tile(ADDRESS(0)), Tile(INT(0)), Tile(INT(0)), Tile(INT(0)), dtype, variant.aligned)
        elif name != "return":
            yield hint(*_examples(hint, variant))


def _format(example: Any) -> str:
    if isinstance(example, Tile):
        return "i" if example.kind == INT else "f"
    return "Qiii" if isinstance(example, Matrix) else "".join(map(_format, example))


@cache
def _source_digest() -> str:
    folder = Path(__file__).parents[1]
    sources = [*sorted(folder.rglob("*.py")), folder.parent / "maths.py", folder.parent / "protocol.py"]
    tools = f"{version('numba')} {version('numba-cuda')} NVVM {nvvm_version()}".encode()
    return hashlib.sha256(b"\0".join([tools, *map(Path.read_bytes, sources)])).hexdigest()[:20]


def _cache_folders() -> list[Path]:
    """Those to read. New kernels go to the last, which is the user's own if NUMBA_CACHE_DIR is read-only."""
    name = f"cuda-{_source_digest()}"
    own = Path(AppDirs("numbaformer", appauthor=False).user_cache_dir, name)
    if not (root := os.environ.get("NUMBA_CACHE_DIR")):
        return [own]
    named = Path(root, name)
    nearest = named if os.path.isdir(named) else root
    is_read_only = os.path.isdir(nearest) and not os.access(nearest, os.W_OK)
    return [named, own] if is_read_only else [named]


def ptx_of(definition: Definition, variant: Variant, *choices: Any) -> str:
    kernel = definition(variant, *choices)
    # Ampere's PTX runs on every later GPU.
    target = (*_HOPPER, "a") if kernel.warp_groups else min(variant.capability, _AMPERE)
    key = hashlib.sha256(repr((variant.precision, variant.aligned, target, choices)).encode()).hexdigest()[
        :20
    ]
    paths = [folder / f"{definition.__name__}-{key}.ptx" for folder in _cache_folders()]
    for path in paths:
        with contextlib.suppress(OSError):
            return path.read_text(encoding="utf-8")
    announce("Compiling GPU kernels on first use; later runs load them from a cache.")
    examples = list(_examples(kernel.function, variant))
    ptx = compile_ptx(kernel.function, examples, target, (kernel.threads, kernel.resident))
    ptx = ptx.replace(entry_name(ptx), definition.__name__)  # for profilers, in place of the mangled name
    with contextlib.suppress(OSError, InputError):  # with nowhere to write, every run compiles
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        write_whole(paths[-1], ptx.encode())
    return ptx


class Gpu:
    """Memory and kernels for one precision. Kernels are compiled on first use."""

    def __init__(self, memory: Memory, precision: str) -> None:
        self.memory, self.precision, self.driver = memory, precision, memory.driver
        self.dtype = Variant(precision, self.driver.capability, True).dtype
        self._loaded: dict[tuple[Any, ...], tuple[Any, int, int, Callable[..., bytes]]] = {}

    @property
    def is_turing(self) -> bool:
        return self.driver.capability < _AMPERE

    def launch(self, kernel: tuple[Any, ...], grid: tuple[int, int, int], *arguments: float) -> None:
        """`kernel` is a definition, whether its matrices are aligned, and the definition's own choices."""
        if 0 in grid:
            return
        function, threads, shared_bytes, pack = self._loaded.get(kernel) or self._load(kernel)
        if self.memory.staged:
            self.memory.flush()
        try:
            packed = pack(*arguments)
        except (struct.error, OverflowError) as error:
            raise DeviceError(f"a size or a setting does not fit the GPU's 32-bit numbers: {error}") from None
        self.driver.launch(function, grid, threads, shared_bytes, packed)
        if (captured := self.memory.caller.captured) is not None:
            captured.append((function, grid, threads, shared_bytes, packed))

    def _load(self, key: tuple[Any, ...]) -> tuple[Any, int, int, Callable[..., bytes]]:
        definition, aligned, *choices = key
        variant = Variant(self.precision, self.driver.capability, aligned)
        kernel = definition(variant, *choices)
        function = self.driver.load(ptx_of(definition, variant, *choices), kernel.shared_bytes)
        pack = struct.Struct(_format(_examples(kernel.function, variant))).pack
        self._loaded[key] = function, kernel.threads, kernel.shared_bytes, pack
        return self._loaded[key]


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)
