"""Two real ranks on this machine. They are started once, and `job.py` has what they do."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import numbaformer as nf
from numbaformer.training.distributed.data_parallel import own_rows
from numbaformer.training.distributed.ranks import share_of_host
from tests.training.job import OPTIONS, classify
from tests.training.test_fit import PAIRS, history, train
from tests.training.test_survival import assert_same_run

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="it needs mpi4py and mpich")


def python(*arguments, launcher=(MPIEXEC, "-n", "2"), **environment):
    root = Path(__file__).parents[3]
    return subprocess.run(
        [*launcher, sys.executable, *arguments],
        cwd=root,
        env={**os.environ, "PYTHONPATH": str(root), "MPIEXEC_TIMEOUT": "300", **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train(folder / "out-whole", **OPTIONS)
    classify(folder / "out-classify")
    return folder


@pytest.fixture(scope="module")
def job(alone, tmp_path_factory):
    """After `alone`, which compiles the kernels once for both ranks."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), encoding="utf-8")
    os.mkfifo(folder / "pipe")
    done = python("-m", "tests.training.job", folder)
    assert (folder / "rank1.json").exists(), done.stderr
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2))
    return SimpleNamespace(folder=folder, first=first, second=second, done=done)


def assert_close_runs(found, expected):
    for ours, theirs in zip(history(found), history(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    ours, theirs = (load_file(each / "checkpoint.safetensors") for each in (found, expected))
    for name in (name for name in theirs if name.startswith("first_moment")):  # a mean of the gradients
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name)


@needs_mpi
class TestTwoRanks:
    @pytest.mark.parametrize("run", ["out-whole", "out-classify"])
    def test_they_train_and_validate_as_one_process_does_dropout_included(self, run, job, alone):
        assert_close_runs(job.folder / run, alone / run)

    @pytest.mark.parametrize(
        "run", ["out-whole", "out-classify", "out-compare", "out-skipped", "out-patient", "out-timed"]
    )
    def test_they_stop_together_and_return_one_model(self, run, job):
        assert isinstance(job.first[run], float)
        assert job.first[run] == job.second[run]

    def test_they_divide_the_processors(self, job):
        assert job.first["threads"] == job.second["threads"] <= max(1, os.cpu_count() // 2)

    def test_rank_0_alone_writes_and_prints(self, job):
        assert job.first["written"]
        assert job.second["written"] == []
        for words in ("Sharing each batch among 2 ranks", "Stopped after step 3", "Step 2 was skipped"):
            assert job.done.stderr.count(words) == 1, words

    def test_a_gradient_that_is_not_finite_on_one_is_skipped_by_both(self, job):
        assert [each["loss"] is None for each in history(job.folder / "out-skipped")] == [False, True, False]

    def test_a_signal_to_one_saves_and_stops_both(self, job):
        assert job.first["out-stopped"] == job.second["out-stopped"] == "KeyboardInterrupt()"
        assert load_file(job.folder / "out-stopped" / "checkpoint.safetensors")["steps"] == 3

    def test_a_failure_on_one_is_raised_on_both_and_the_command_prints_it_once(self, job):
        assert job.first["out-failed"] == job.second["out-failed"]
        assert job.done.returncode == 1
        [message] = [line for line in job.done.stderr.splitlines() if "the disk has gone" in line]
        assert message.startswith("Error: rank 1, on ")
        assert "Traceback" not in job.done.stderr

    def test_a_failed_run_resumes_bit_equal_on_two_and_to_rounding_on_one(self, job, alone):
        assert_same_run(job.folder / "out-resumed", job.folder / "out-whole")
        assert load_file(job.folder / "out-failed" / "checkpoint.safetensors")["steps"] == 4
        train(job.folder / "out-failed", **OPTIONS)
        assert_close_runs(job.folder / "out-failed", alone / "out-whole")

    def test_ranks_with_different_data_are_refused(self, job):
        assert "ranks 0 and 1 differ in their data" in job.first["out-unlike"]

    def test_a_pipe_is_refused_and_not_waited_on(self, job):
        assert "pipe can be read only once" in job.first["out-piped"]

    def test_a_rank_that_leaves_without_a_word_takes_the_other_with_it(self):
        code = "from numbaformer.training.distributed.ranks import join\n"
        code += "with join().together():\n  join().rank and exit()"
        done = python("-c", code)
        assert done.returncode
        assert "Rank 1 ends the job" in done.stderr


@needs_mpi
def test_a_launcher_from_another_mpi_is_refused():
    code = "from numbaformer.training.distributed.ranks import join; join()"
    done = python("-c", code, launcher=(), OMPI_COMM_WORLD_SIZE="2")
    assert "counts 1: the launcher belongs to another MPI" in done.stderr


def test_without_mpi4py_a_launcher_is_refused_but_slurms_tasks_train_alone(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for name, value in {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    train(tmp_path / "batch", steps=1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    train(tmp_path / "task", steps=1)
    assert caplog.text.count("trains alone") == 1
    monkeypatch.setenv("PMI_SIZE", "8")
    with pytest.raises(nf.InputError, match=r"one of 8 processes.*\.\[mpi\]"):
        train(tmp_path / "step", steps=1)
    assert not (tmp_path / "step").exists()


@pytest.mark.parametrize(
    ("tokens", "size", "bounds"),
    [
        ([30, 10, 10, 10], 2, [0, 1, 4]),
        ([5] * 6, 3, [0, 2, 4, 6]),
        ([7], 3, [0, 0, 1, 1]),
        ([0, 0], 2, [0, 1, 2]),
    ],
)
def test_rows_are_split_by_their_tokens_and_each_has_one_owner(tokens, size, bounds):
    found = [own_rows(tokens, SimpleNamespace(rank=rank, size=size)) for rank in range(size)]
    assert found == [(bounds[rank], bounds[rank + 1]) for rank in range(size)]


@pytest.mark.parametrize(
    ("processors", "quota", "threads"),
    [
        ([range(12)] * 3, None, [4, 4, 4]),
        ([range(12)] * 3, 6, [2, 2, 2]),
        ([range(2)] * 3, None, [1, 1, 1]),
        ([range(4), range(4), range(4, 8)], None, [2, 2, 4]),
    ],
)
def test_a_hosts_processors_are_divided_within_its_pinning_and_its_quota(processors, quota, threads):
    sets = [frozenset(each) for each in processors]
    assert [share_of_host(sets, index, quota) for index in range(len(sets))] == threads
