import onnxruntime
import pytest

import numbaformer as nf
from numbaformer import machine
from tests.pipeline.untrained import untrained

JOB = "slurm/job_7"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def groups(files, own=""):
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": own}
        for name, text in paths.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_ROOT", tmp_path)

    return groups


@pytest.mark.parametrize(
    ("files", "own", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, "0::/\n", 3),
        ({"cpu.max": "50000 100000\n"}, "", 1),
        ({"cpu.max": "max 100000\n"}, "", None),
        ({"cpu.max": "max 100000\n", f"{JOB}/cpu.max": "200000 100000\n"}, f"0::/{JOB}/step_0\n", 2),
        (
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            "3:cpu,cpuacct:/other\n",
            2,
        ),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", None),
        ({}, "", None),
    ],
)
def test_a_quota_is_read_in_whole_processors(groups, files, own, expected):
    groups(files, own)
    assert machine.processor_quota() == expected


@pytest.mark.parametrize(
    ("files", "own"),
    [
        (
            {
                f"{JOB}/memory.max": "5000\n",
                f"{JOB}/step_0/memory.max": "max\n",
                "slurm/job_8/memory.max": "9\n",
            },
            "0::",
        ),
        ({f"memory/{JOB}/memory.limit_in_bytes": "5000\n"}, "9:memory:"),
    ],
)
def test_the_memory_limit_is_that_of_the_processs_own_job(groups, files, own):
    groups(files, f"{own}/{JOB}/step_0\n")
    assert machine.memory_size() == 5000


def test_an_export_runs_on_the_threads_that_a_quota_allows(groups, tmp_path, monkeypatch):
    nf.export.to_onnx(untrained("embed"), tmp_path / "export")
    groups({"cpu.max": "100000 100000\n"})
    threads, open_session = [], onnxruntime.InferenceSession

    def noting_threads(path, options, **more):
        threads.append(options.intra_op_num_threads)
        return open_session(path, options, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", noting_threads)
    nf.load(tmp_path / "export")
    nf.load(tmp_path / "export", threads=2)
    assert threads == [1, 2]
