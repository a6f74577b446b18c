"""Numba's compiler, arranged for kernels that are made of many small functions.

Left alone, Numba optimises every function and makes machine code of it, and does both again in each of its
callers. Here a function is only translated into LLVM's instructions. A kernel is then linked with all that
it calls, and is optimised once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import cgutils, compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from numbaformer.errors import DeviceError
from numbaformer.kernels.cpu.simd.target import CODEGEN

if numba.config.DISABLE_JIT:
    raise DeviceError("the CPU kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")

_OPTIONS = {
    # Fusing a multiply with an add is the only liberty: the others lose NaN, or reorder exp2 and the sums.
    "fastmath": {"contract"},
    "error_model": "numpy",
    "nopython": True,
    "no_cpython_wrapper": True,
    "_nrt": False,
}


class _Pipeline(compiler.Compiler):  # type: ignore[misc]
    """Kernels have no closures, no arrays and no reference counts, so they skip the passes for those."""

    SKIPPED = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites, typed_passes.IRLegalization

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [(step, name) for step, name in pipeline.passes if step not in self.SKIPPED]
        pipeline.finalize()
        return [pipeline]


class _Translation(JITCodeLibrary):  # type: ignore[misc]
    """One function's instructions, as Numba emits them, and the libraries of the functions that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(CODEGEN, name)
        self.texts: list[str] = []

    def add_ir_module(self, module: Any) -> None:
        self.texts.append(cgutils.normalize_ir_text(str(module)))

    def finalize(self) -> None:
        self._finalized = True


class _LinkedKernel(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module do this too."""

    def _optimize_final_module(self) -> None:
        passes, builder = CODEGEN._module_pass_manager()
        # Inline first, or two calls in the arms of an `if` could become one, and lose their constants.
        inlining = llvm.create_new_module_pass_manager()
        inlining.add_sroa_pass()
        inlining.add_always_inliner_pass()
        # Then drop each call's test for an error. Sums would sink past it, away from their loads, and spill.
        inlining.add_sroa_pass()
        inlining.add_sccp_pass()
        inlining.add_simplify_cfg_pass()
        inlining.run(self._final_module, builder)
        passes.run(self._final_module, builder)


@cache
def translated(
    function: Callable[..., Any], arguments: tuple[Any, ...], inlined: bool = False, for_c: bool = False
) -> Any:
    """Numba's result for a function and the types of its arguments. It has no machine code yet."""
    flags, options = compiler.Flags(), {**_OPTIONS, "forceinline": inlined, "no_cfunc_wrapper": not for_c}
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Translation(function.__name__)
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library, _Pipeline)


def _reachable(library: Any) -> list[Any]:
    """A library and those that it calls. Numba's own, such as `min`'s, hold their callees already."""
    found = [library]
    for each in found:
        if isinstance(each, _Translation):
            found += [callee for callee in dict.fromkeys(each._linking_libraries) if callee not in found]
    return found


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_function(
    function: Callable[..., Any], arguments: tuple[Any, ...], for_c: bool
) -> tuple[str, Any]:
    """A symbol and the Numba library that defines it, in C's calling convention or else in Numba's."""
    result = translated(function, arguments, for_c=for_c)
    symbol = result.fndesc.llvm_cfunc_wrapper_name if for_c else result.fndesc.llvm_func_name
    kernel = _LinkedKernel(CODEGEN, function.__name__)
    kernel.enable_object_caching()
    for library in _reachable(result.library):
        if isinstance(library, _Translation):
            for text in library.texts:
                kernel.add_llvm_module(llvm.parse_assembly(text))
        else:
            kernel.add_linking_library(library)
    for defined in kernel.get_defined_functions():
        if defined.name != symbol and defined.linkage == llvm.Linkage.external:
            defined.linkage = "linkonce_odr"  # so that it is dropped once it has been inlined
    kernel.finalize()
    return symbol, kernel
