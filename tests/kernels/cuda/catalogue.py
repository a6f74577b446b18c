"""Every kernel definition with its compile-time choices, and what the assembler makes of them."""

import pkgutil
import re
from importlib import import_module
from itertools import product

from cuda.bindings import nvjitlink

from numbaformer.kernels import cuda
from numbaformer.kernels.cuda import partials, recurrence
from numbaformer.kernels.cuda.attention import backward, decode, forward
from numbaformer.kernels.cuda.attention.blocks import HEAD_SIZES, Case
from numbaformer.kernels.cuda.gemm import gemv, linear

SIDES = (linear.SMALL, linear.LARGE)
ATTENTION = (forward.attention_kernel, backward.query_gradient_kernel, backward.key_gradient_kernel)
CASES = [(Case(size, *flags),) for size in HEAD_SIZES for flags in product((True, False), repeat=3)]
PRODUCTS = {
    linear.linear_kernel: list(product(SIDES, (False, True))),
    linear.weight_gradient_kernel: list(product(SIDES)),
    **dict.fromkeys(ATTENTION, CASES),
}
CHOICES = PRODUCTS | dict.fromkeys([recurrence.recur_kernel, recurrence.recur_backward_kernel], ((4,), (1,)))
CHOICES |= {
    decode.decode_kernel: CASES,
    gemv.gemv_kernel: [(gemv.ROWS,), (1,)],
    partials.add_partials_kernel: [(True,), (False,)],
}
DEFINITIONS = [
    definition
    for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    for name, definition in vars(import_module(module.name)).items()
    if name.endswith("_kernel") and not name.startswith("_")
]


def assemble(ptx, architecture):
    """The cubin, and the assembler's report. nvJitLink needs no driver."""
    options = [f"-arch={architecture}", "-verbose", "-no-cache"]
    linker, source = nvjitlink.create(len(options), options), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, report)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), report.decode()


def spilled_bytes(report):
    return int(re.search(r"(\d+) bytes spill stores", report).group(1))
