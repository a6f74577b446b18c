"""AMX's integer instructions in NumPy, for kernels that compile later and run on one thread."""

import ctypes

import numpy as np
from llvmlite import ir

from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.primitive import INT64

_NAMES = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tileloaddt164", "tilestored64", "tdpbsud"]
_REGISTERS, _CALLS = np.zeros((8, 16, 64), np.uint8), set()


def _row(address):
    return np.ctypeslib.as_array((ctypes.c_uint8 * 64).from_address(address))


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _execute(number, first, second, third):
    _CALLS.add(name := _NAMES[number])
    if name == "tilezero":
        _REGISTERS[first] = 0
    elif name.startswith("tileload"):
        _REGISTERS[first] = [_row(second + i * third) for i in range(16)]
    elif name == "tilestored64":
        for i in range(16):
            _row(second + i * third)[:] = _REGISTERS[first, i]
    elif name == "tdpbsud":
        signed = _REGISTERS[second].view(np.int8).reshape(16, 16, 4).astype(np.int32)
        unsigned = _REGISTERS[third].reshape(16, 16, 4).astype(np.int32)
        _REGISTERS[first].view(np.int32)[:] += np.einsum("mkb,knb->mn", signed, unsigned)


def _emit(emitter, name, *arguments):
    builder = emitter.builder
    words = [builder.ptrtoint(a, INT64) if a.type.is_pointer else builder.zext(a, INT64) for a in arguments]
    kind = ir.FunctionType(ir.VoidType(), [INT64] * 4).as_pointer()
    function = builder.inttoptr(INT64(ctypes.cast(_execute, ctypes.c_void_p).value), kind)
    builder.call(function, [INT64(_NAMES.index(name)), *words, *[INT64(0)] * (3 - len(words))])


def emulate():
    """Returns the set to which each instruction's name is added when it runs."""
    amx._emit = _emit
    return _CALLS
