#!/usr/bin/env bash
# Runs the kernels' properties, a short job and the file handling on Windows' Python, under Wine.
. "$(dirname "$0")/common.sh"
WIN=$PWD/build/windows
export WINEPREFIX=$WIN/wine WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b"  # Wine's own C runtime lacks crealf

need wine wine wine64
need x86_64-w64-mingw32-gcc gcc-mingw-w64-x86-64-win32
if [ ! "$WIN/installed" -nt pyproject.toml ]; then
    [ -d "$WIN/python" ] || micromamba create -qy -p "$WIN/python" --platform win-64 -c conda-forge python=3.13
    wine winecfg -v win10
    # pip judges a dependency's markers by the host, so it would leave out these two.
    install_wheels "$WIN/python/Lib/site-packages" --python-version 3.13 --platform win_amd64 colorama pywin32
    rm -f "$WIN/python/DLLs/_wmi.pyd"  # which aborts under Wine
    echo 'import _winapi; del _winapi.CopyFile2  # which Wine 8 lacks' >"$WIN/python/Lib/sitecustomize.py"
    # Rust extensions import this function, which Wine 8 lacks.
    x86_64-w64-mingw32-gcc -shared -x c - -o "$WIN/python/bcryptprimitives.dll" -ladvapi32 <<'C'
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
C
    touch "$WIN/installed"
fi

FOLDER=$(winepath -w "$WIN/python")
# Python under Wine needs its three streams to be pipes or a terminal.
true | WINEPATH="$FOLDER;$FOLDER\\Library\\bin" PYTHONPATH=$(winepath -w "$PWD") NUMBA_CACHE_DIR=$(winepath -w "$WIN")\\kernels \
    wine "$WIN/python/python.exe" -m pytest -q -p no:cacheprovider \
    "${@:-tests/kernels/test_properties.py}" tests/platforms/test_{job,files}.py 2>&1 | cat
