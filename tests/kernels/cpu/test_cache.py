"""Each test works on its own copy of the kernel sources."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import numbaformer

RELU = """
import numpy as np
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import RELU, Epilogue

backend = get_backend()
out = backend.empty((1, 2))
backend.elementwise(backend.upload(np.array([[-1.0, 2.0]])), out, Epilogue(RELU))
print(out.tolist())
"""
NOTICE = "compiling kernels"


def copy_sources(folder):
    source, package = Path(numbaformer.__file__).parent, folder / "numbaformer"
    shutil.copytree(
        source / "kernels", package / "kernels", ignore=shutil.ignore_patterns("__pycache__", "cuda")
    )
    for name in ("__init__.py", "collector.py", "errors.py", "forks.py", "machine.py"):
        shutil.copy(source / name, package)
    return folder


def cached_files(folder):
    return sorted(folder.rglob("*.bin"))


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, python):
    folder = copy_sources(tmp_path_factory.mktemp("first"))
    return folder, python(RELU, folder=folder)


@pytest.fixture
def warm(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "warm")


def test_the_first_run_says_once_that_it_compiles_and_the_second_compiles_nothing(first_run, warm, python):
    assert first_run[1].stderr.count(NOTICE) == 1
    second = python(RELU, folder=warm)
    assert second.stderr == ""
    assert second.stdout.strip() == first_run[1].stdout.strip() == "[[0.0, 2.0]]"


@pytest.mark.parametrize(
    ("name", "before", "after", "expected"),
    [
        ("maths.py", "where(x < 0.0, 0.0, x)", "where(x < 0.0, 7.0, x)", "[[7.0, 2.0]]"),
        ("cpu/simd/tile.py", 'operator.lt: "<"', 'operator.lt: ">"', "[[-1.0, 0.0]]"),
    ],
)
def test_a_change_to_a_callee_in_another_file_replaces_the_cached_kernel(
    warm, python, name, before, after, expected
):
    path, earlier = warm / "numbaformer" / "kernels" / name, cached_files(warm)
    text = path.read_text(encoding="utf-8")
    assert before in text
    path.write_text(text.replace(before, after + " "), encoding="utf-8")
    assert python(RELU, folder=warm).stdout.strip() == expected
    assert len(cached_files(warm)) == len(earlier)
    assert not set(cached_files(warm)) & set(earlier)


@pytest.mark.parametrize("setting", [{"NUMBA_BOUNDSCHECK": 1}, {"NUMBA_CPU_NAME": "generic"}])
def test_other_settings_get_kernels_of_their_own(warm, python, setting):
    assert NOTICE in python(RELU, folder=warm, **setting).stderr
    assert NOTICE not in python(RELU, folder=warm).stderr


def test_a_damaged_file_is_compiled_again(warm, python):
    for path in cached_files(warm):
        path.write_bytes(path.read_bytes()[:-100])
    result = python(RELU, folder=warm)
    assert NOTICE in result.stderr
    assert result.stdout.strip() == "[[0.0, 2.0]]"


def test_several_processes_may_fill_a_cold_cache_at_once(tmp_path, python):
    folder, cache = copy_sources(tmp_path / "sources"), tmp_path / "cache"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: python(RELU, folder=folder, NUMBA_CACHE_DIR=cache), range(2)))
    assert cached_files(cache)
    assert python(RELU, folder=folder, NUMBA_CACHE_DIR=cache).stderr == ""


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install_caches_at_home_or_else_warns_once_and_runs(tmp_path, python, home_is_writable):
    folder, home = copy_sources(tmp_path / "sources"), tmp_path / "home"
    # A file in a folder's place stops even the superuser, whom permissions do not.
    (folder / "numbaformer" / "kernels" / "cpu" / "__pycache__").touch()
    if not home_is_writable:
        home.touch()
    redirect = f"import numba.misc.appdirs; numba.misc.appdirs.user_cache_dir = lambda *_: {str(home)!r}"
    result = python(redirect + RELU, folder=folder)
    assert result.stdout.strip() == "[[0.0, 2.0]]"
    assert result.stderr.count("cannot write its kernel cache") == (not home_is_writable)
    assert bool(cached_files(tmp_path)) == home_is_writable


def test_a_read_only_cache_is_read_and_new_kernels_go_to_a_place_that_is_writable(warm, tmp_path, python):
    home, before = tmp_path / "home", cached_files(warm)
    # Permissions would not stop the superuser, so the system's refusal is imitated.
    read_only = f"""
import os, sys, numba.misc.appdirs
numba.misc.appdirs.user_cache_dir = lambda *_: {str(home)!r}
def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith({str(warm)!r}):
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError(13, "Permission denied")
sys.addaudithook(refuse)
"""
    assert python(read_only + RELU, folder=warm).stderr == ""
    assert python(read_only + RELU, folder=warm, NUMBA_CACHE_DIR=tmp_path / "empty").stderr == ""
    another = read_only + RELU + "backend.swiglu(out, backend.empty((1, 1)))"
    assert NOTICE in python(another, folder=warm).stderr
    assert python(another, folder=warm).stderr == ""
    assert len(cached_files(home)) == 1
    assert cached_files(warm) == before
