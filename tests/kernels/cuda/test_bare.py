"""`make gpu` runs where nothing can be installed, so it imports none of the product's plumbing."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[3]
PROGRAM = """
import sys
from pathlib import Path
from tests.ptx.driver import EmulatedDriver

sys.modules.update(dict.fromkeys(sys.argv[2:]))
import numbaformer as nf
from bench import gpu
from bench.races import gpu_generation
from bench.races import training
from bench import worker
from bench import workloads
from numbaformer.kernels import cuda
from numbaformer.kernels.cuda.runtime.memory import Memory

memory = Memory(EmulatedDriver())
cuda._memory = lambda: memory
races = ["steps in bfloat16", "steps in float32", "generation in bfloat16", "generation in float32"]
assert list(gpu.stages(Path())) == ["properties", "training", *races]
assert gpu.check_property(("swiglu", "bfloat16")) is None
config = nf.Config(vocab_size=50, width=16, heads=2, ffn_width=16, encoder_layers=1, decoder_layers=1)
workloads.WORKLOADS["small"] = small = workloads.Workload("Seq2Seq", config, 2)
gpu.TOLERANCES = {"bfloat16": 1e-2}
gpu.compare_training(Path(sys.argv[1]), small, steps=2)
worker.Worker("numbaformer", "cuda", "bfloat16", "1").train("small", 1, seed=0, steps=1)
nf.generate(small.model().to("cuda"), [[1]], [[2]], max_new_tokens=2, precision="bfloat16")
workloads.WORKLOADS["mt-base"].model()
"""


def test_make_gpu_needs_none_of_the_other_packages(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    others = {canonicalize_name(Requirement(each).name) for each in wanted} - {"numpy", "numba", "torch"}
    modules = [
        module
        for module, owners in packages_distributions().items()
        if canonicalize_name(owners[0]) in others
    ]
    assert {"hypothesis", "psutil", "safetensors", "pytest"} <= set(modules)
    report = tmp_path / "training.json"
    subprocess.run([sys.executable, "-c", PROGRAM, report, *modules], cwd=ROOT, check=True)
    assert json.loads(report.read_text())["largest_relative_difference"]["bfloat16"] > 0
