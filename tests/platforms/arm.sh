#!/usr/bin/env bash
# Runs the kernels' properties and a short job on aarch64 Linux, under QEMU. It proves results, not speed.
. "$(dirname "$0")/common.sh"
ARM=$PWD/build/arm

need qemu-aarch64 qemu-user
if [ ! "$ARM/installed" -nt pyproject.toml ]; then
    [ -d "$ARM/python" ] || micromamba create -qy -p "$ARM/python" --platform linux-aarch64 -c conda-forge \
        python=3.12 libstdcxx libgomp sysroot_linux-aarch64
    [ -d "$ARM/llvm" ] || micromamba create -qy -p "$ARM/llvm" -c conda-forge llvm-tools
    install_wheels "$ARM/site" --python-version 3.12 --platform=manylinux{_2_28,_2_27,_2_17,2014}_aarch64
    touch "$ARM/installed"
fi

# QEMU looks in the sysroot first. There it finds a Neoverse N1 in place of the host, whose description crashes ONNX Runtime.
ROOT=$ARM/python/aarch64-conda-linux-gnu/sysroot
mkdir -p "$ROOT/proc"
for processor in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$processor" Features "fp asimd crc32 atomics fphp asimdhp asimdrdm asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
    echo
done >"$ROOT/proc/cpuinfo"

emulate() {
    NUMBA_CACHE_DIR=$ARM/kernels PYTHONPATH=$ARM/site:$PWD \
        qemu-aarch64 -cpu "$1" -L "$ROOT" -E LD_LIBRARY_PATH="$ARM/python/lib" "$ARM/python/bin/python3.12" "${@:2}"
}
n1() { emulate neoverse-n1 "$@"; }
v1() { NUMBA_CPU_NAME=neoverse-v1 NUMBA_CPU_FEATURES=-sve emulate max,sve=off,pauth=off "$@"; }
TEST=(-m pytest -q -p no:cacheprovider)

float32() {
    n1 -c 'from numbaformer.kernels.cpu.simd.target import *; assert ARM_DOT == "sdot", PROCESSOR'
    n1 "${TEST[@]}" tests/kernels/test_properties.py tests/platforms/test_job.py -k "not mixed"
}

quantised() {
    v1 -c 'from numbaformer.kernels.cpu.simd.target import *; assert ARM_DOT == "usdot", PROCESSOR'
    for precision in int8 int4; do
        ONLY=(tests/kernels/test_properties.py --precision $precision -k "linear and not gradient and not mixed")
        n1 "${TEST[@]}" "${ONLY[@]}"  # sdot
        v1 "${TEST[@]}" "${ONLY[@]}"  # i8mm
    done
    TRAINING=(tests/kernels/test_properties.py -k mixed --examples 8)
    n1 "${TEST[@]}" "${TRAINING[@]}"
    v1 "${TEST[@]}" "${TRAINING[@]}"
    n1 -m tests.platforms.arm_loops "$ARM/loops"
    "$PYTHON" tests/platforms/arm_throughput.py "$ARM/llvm/bin/llvm-mca" "$ARM/loops"
}

float32 & first=$!
quantised & second=$!
status=0
wait $first || status=1
wait $second || status=1
exit $status
