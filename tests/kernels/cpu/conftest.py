import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def python():
    """Run Python in a new process, since Numba reads its settings once. None of this process's apply."""

    def run(code=None, *, arguments=(), folder=ROOT, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        program = [] if code is None else ["-c", textwrap.dedent(code)]
        result = subprocess.run(
            [sys.executable, *program, *arguments],
            cwd=folder,
            env=environment | {name: str(value) for name, value in settings.items()},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run
