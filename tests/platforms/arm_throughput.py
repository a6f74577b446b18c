"""How close llvm-mca puts each loop from `arm_loops` to its products alone: LLVM-MCA FOLDER."""

import re
import subprocess
import sys
from pathlib import Path

ITERATIONS = 200


def cycles(program, processor, lines):
    command = [program, "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ITERATIONS


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[2]).iterdir()):
        (kernel, instruction, processor), loop = path.name.split("."), path.read_text().splitlines()
        products = [line for line in loop if instruction in line]
        whole, alone = (cycles(sys.argv[1], processor, lines) for lines in (loop, products))
        print(
            f"{kernel} on {processor}: {len(products)} {instruction} in {whole:.1f} cycles, alone {alone:.1f}"
        )
