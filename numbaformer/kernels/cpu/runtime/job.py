"""Jobs: the arguments of one launch, which Python lays out in memory for every thread to read.

A job is a NamedTuple of pointers, integers, floats and other jobs. Each field takes whole 8-byte words.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from numbaformer.kernels.cpu.simd.pointer import POINTER, POINTER_WORDS, PointerType
from numbaformer.kernels.cpu.simd.primitive import FLOAT, INT64, Emitter, Value, primitive


class JobType(types.Type):  # type: ignore[misc]
    """The address of a job. Reading a field loads it, so passing a job costs one register."""

    def __init__(self, description: type) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}  # the first word and the Numba type of each
        self.format = ""  # for `struct`, a letter a word
        for name, annotation in description.__annotations__.items():
            if annotation in (int, bool):
                kind, letters = types.int64, "q"
            elif annotation is float:
                kind, letters = types.float32, "d"
            elif get_args(annotation):
                kind, letters = get_args(annotation)[1], "Q" * POINTER_WORDS
            else:
                kind = job_type(annotation)
                letters = kind.format
            self.fields[name] = len(self.format), kind
            self.format += letters
        super().__init__(f"Job({description.__module__}.{description.__name__})")


@cache
def job_type(description: type) -> JobType:
    return JobType(description)


register_model(JobType)(lambda manager, job: models.PrimitiveModel(manager, job, INT64.as_pointer()))


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> Any:
        return job.fields[name][1] if name in job.fields else None


def _field(_: Any, builder: Any, job: JobType, address: Any, name: str) -> Any:
    word, kind = job.fields[name]
    place = builder.gep(address, [INT64(word)])
    if isinstance(kind, JobType):
        return place
    stored = POINTER if isinstance(kind, PointerType) else INT64 if kind == types.int64 else ir.DoubleType()
    value = builder.load(builder.bitcast(place, stored.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so it can leave a loop
    return builder.fptrunc(value, FLOAT) if kind == types.float32 else value


infer_getattr(_Fields)
lower_getattr_generic(JobType)(_field)

_ARRAY_DATA = object.__basicsize__  # where NumPy's C interface, PyArray_DATA, finds an array's address
_word_at = ctypes.c_size_t.from_address


def address_of(array: np.ndarray[Any, Any]) -> int:
    """`array.ctypes.data`, which is too slow to ask of every buffer of every launch."""
    return _word_at(id(array) + _ARRAY_DATA).value


def _words(job: JobType, path: str) -> Iterator[str]:
    """A Python expression for each word of the job at `path`."""
    for index, (_, kind) in enumerate(job.fields.values()):
        field = f"{path}[{index}]"
        if isinstance(kind, JobType):
            yield from _words(kind, field)
        elif isinstance(kind, PointerType):
            start = f"word_at(id({field}) + {_ARRAY_DATA}).value"
            for word in (start, start, f"{start} + {field}.nbytes")[:POINTER_WORDS]:
                yield f"{word} if isinstance({field}, ndarray) else absent[{field}]"
        else:
            yield field


def writer(job: JobType) -> Callable[[memoryview, int, tuple[Any, ...]], None]:
    """`write(memory, offset, job)`, spelled out as one expression: walking the fields takes twice as long."""
    pack = struct.Struct(job.format).pack_into
    names = {"pack": pack, "word_at": _word_at, "ndarray": np.ndarray, "absent": {None: 0}}
    write: Callable[..., None] = eval(
        f"lambda memory, offset, job: pack(memory, offset, {', '.join(_words(job, 'job'))})", names
    )
    return write


def _pointers(job: JobType, path: str) -> Iterator[str]:
    for index, (_, kind) in enumerate(job.fields.values()):
        if isinstance(kind, JobType):
            yield from _pointers(kind, f"{path}[{index}]")
        elif isinstance(kind, PointerType):
            yield f"{path}[{index}]"


def lister(job: JobType) -> Callable[[tuple[Any, ...]], list[Any]]:
    """In the same way, a function that gives a job's arrays."""
    arrays: Callable[..., list[Any]] = eval(f"lambda job: [{', '.join(_pointers(job, 'job'))}]")
    return arrays


@primitive(lambda *_: types.boolean)
def run_task(emitter: Emitter, kernel: Value, job: Value, task: Value, start: Value, end: Value) -> Any:
    """Call the kernel at an address, with scratch memory between two others. True if it raised."""
    builder, convention = emitter.builder, emitter.context.call_conv
    arguments = job.type, types.int64, PointerType(types.float32)
    function = builder.inttoptr(kernel.code, convention.get_function_type(types.void, arguments).as_pointer())
    limits = [builder.inttoptr(limit.code, POINTER.element) for limit in (start, start, end)]
    values = job.code, task.code, emitter.pack(limits[:POINTER_WORDS])
    status, _ = convention.call_function(builder, function, types.void, arguments, values)
    return status.is_error
