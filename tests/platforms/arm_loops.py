"""On Arm, writes the hot kernels' inner loops as assembly into a folder, and fails if one spills."""

import re
import sys
from pathlib import Path

import llvmlite.binding as llvm

from numbaformer.kernels.cpu.attention.backward import _attend_backward
from numbaformer.kernels.cpu.attention.forward import _attend
from numbaformer.kernels.cpu.gemm.blocked import gemm_float32
from numbaformer.kernels.cpu.gemm.int4 import gemv_int4
from numbaformer.kernels.cpu.gemm.int8 import gemm_int8
from numbaformer.kernels.cpu.simd.compiler import compile_function

KERNELS = {
    gemm_float32: "fmla",
    _attend: "fmla",
    _attend_backward: "fmla",
    gemm_int8: "sdot",
    gemv_int4: "sdot",
}
# One vector is stored and loaded again for 96 products. A tile of four rows spills none, but is slower.
ALLOWED = {"gemm_float32.fmla.neoverse-n1": 2}


def inner_loop(assembly, instruction):
    """Of the basic blocks that hold no polynomial, the one with the most of this instruction."""
    blocks = [
        re.findall(r"^\t[a-z].*", block, re.M) for block in re.split(r"\n\.LBB.*|\n\tb[.\t].*", assembly)
    ]
    products = ["\n".join(block) for block in blocks if instruction != "fmla" or "fmul" not in str(block)]
    loop = max(products, key=lambda block: block.count(instruction))
    assert instruction in loop
    return loop


def main(folder):
    folder.mkdir(exist_ok=True)
    spills = {}
    for kernel, instruction in KERNELS.items():
        text = compile_function(kernel.function, kernel.arguments, False)[1].get_llvm_str()
        for processor in ("neoverse-n1", "apple-m1"):
            module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", text))
            machine = llvm.Target.from_default_triple().create_target_machine(cpu=processor, opt=3)
            loop = inner_loop(machine.emit_assembly(module), instruction)
            name = f"{kernel.function.__name__.lstrip('_')}.{instruction}.{processor}"
            (folder / name).write_text(f"{loop}\n")
            spills[name] = len(re.findall(r"\b[qds]\d+, \[sp", loop))
    if over := {name: count for name, count in spills.items() if count > ALLOWED.get(name, 0)}:
        raise SystemExit(f"these loops keep vectors on the stack: {over}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
