"""Runs a few lines of PTX as a kernel, for the interpreter's own tests."""

import struct

import numpy as np

from .driver import EmulatedDriver

# %t is the thread's index in its block, %i its index in the grid, and %s the start of shared memory.
# %a0, %a1, ... are the arrays, and %e0, %e1, ... the addresses of row %i in each.
KERNEL = """.version 9.0
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry snippet({parameters}) {{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %t, %i, %s, %r<16>; .reg .f32 %f<160>;
.reg .b64 %a<8>, %e<8>, %d<8>;
mov.u32 %t, %tid.x; mov.u32 %i, %ctaid.x; mad.lo.u32 %i, %i, {threads}, %t; mov.u32 %s, tile; {addresses}
{body}
ret;
}}
"""
FIRST_LINE = 9


def kernel(body, row_sizes=(), threads=32, target="sm_80"):
    parameters = ", ".join(f".param .u64 array{i}" for i in range(len(row_sizes)))
    addresses = " ".join(
        f"ld.param.u64 %a{i}, [array{i}]; mad.wide.u32 %e{i}, %i, {size}, %a{i};"
        for i, size in enumerate(row_sizes)
    )
    return KERNEL.format(
        target=target, parameters=parameters, threads=threads, addresses=addresses, body=body
    )


def run(body, *arrays, threads=32, blocks=1, shared=0, target="sm_80", **options):
    """The last array as the kernel leaves it."""
    driver = EmulatedDriver(capability=(9, 0), **options)
    addresses = [driver.allocate(array.nbytes) for array in arrays]
    for address, array in zip(addresses, arrays, strict=True):
        driver.upload(address, np.ascontiguousarray(array))
    function = driver.load(kernel(body, [array[0].nbytes for array in arrays], threads, target), shared)
    driver.launch(function, (blocks, 1, 1), threads, shared, struct.pack(f"{len(arrays)}Q", *addresses))
    if not arrays:
        return None
    result = np.empty(arrays[-1].shape, arrays[-1].dtype)
    driver.download(result, addresses[-1])
    return result


def bfloat_bits(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
