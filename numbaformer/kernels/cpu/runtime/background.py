"""Compiling on the other cores. Numba holds the GIL, so each of them gets a process.

Such a process is a new interpreter that imports only the kernels. It reads their names, one on a line, and
fills the disk cache. Nothing depends on it: a kernel that it has not delivered is compiled at its launch.
"""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from numbaformer.forks import at_fork

_MOST_PROCESSES = 3  # a job has few large kernels, and each process takes a second to start
_PROGRAM = """
import importlib, json, sys
sys.path[:] = json.loads(sys.argv[1])
for line in sys.stdin:
    module, name = line.split()
    getattr(importlib.import_module(module), name).code
    print(flush=True)
"""


class Compilable(Protocol):
    function: Callable[..., Any]

    @property
    def code(self) -> int: ...


def _can_start_python() -> bool:
    """In a frozen program or a web server, `sys.executable` may be something else."""
    return Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


class BackgroundCompilers:
    def __init__(self) -> None:
        self._reset()
        at_fork(after_in_child=self._reset)  # the processes are its parent's
        atexit.register(self._stop)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[Compilable] = []
        self._taken: dict[Compilable, threading.Event] = {}  # each is set when its process has answered
        self._processes: list[subprocess.Popen[bytes]] = []

    def expect(self, kernels: Iterable[Compilable]) -> None:
        """Note kernels that are missing from the cache, and will probably be launched."""
        with self._lock:
            self._waiting += [each for each in kernels if each not in (*self._waiting, *self._taken)]

    def start(self, threads: int) -> None:
        """Begin on the expected kernels, so that at most `threads` processors compile, with the caller's."""
        with self._lock, suppress(OSError, RuntimeError):  # the system may refuse a process or a thread
            self._processes = [process for process in self._processes if process.poll() is None]
            count = min(threads - 1, _MOST_PROCESSES) - len(self._processes)
            for _ in range(min(count, len(self._waiting)) if _can_start_python() else 0):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
                self._processes.append(process)
                threading.Thread(target=self._feed, args=(process,), daemon=True).start()

    def claim(self, kernel: Compilable) -> None:
        """The caller needs a kernel now. While a process has it, the caller compiles other expected ones."""
        with self._lock:
            if kernel in self._waiting:
                self._waiting.remove(kernel)
            done = self._taken.get(kernel)
        while done and not done.is_set():
            with self._lock:
                other = self._waiting.pop(0) if self._waiting else None
            if other:
                _ = other.code
            else:
                done.wait(0.1)  # on Windows, Ctrl-C cannot end a wait

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        """Give a process one kernel at a time. It ends when its input does, so also if this one is killed."""
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(OSError), process:
            while True:
                with self._lock:
                    if not self._waiting:
                        process.kill()  # a forked child could be holding its input open
                        return
                    kernel = self._waiting.pop(0)
                    done = self._taken[kernel] = threading.Event()
                try:
                    process.stdin.write(f"{kernel.function.__module__} {kernel.function.__name__}\n".encode())
                    if not process.stdout.readline():
                        return
                finally:
                    done.set()

    def _stop(self) -> None:
        with self._lock:
            self._waiting.clear()
        for process in self._processes:
            process.kill()
            process.wait()


COMPILERS = BackgroundCompilers()
