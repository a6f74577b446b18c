"""The checks without a GPU can fail: each fault here is planted in a real kernel's PTX, and caught."""

import re

import pytest

from numbaformer.kernels import get_backend
from numbaformer.kernels.cuda.runtime import launch
from numbaformer.testing import check_kernel
from tests.ptx import KernelError

FAULTS = {
    "a missing barrier": ("linear", (8, 0), r"bar\.sync 0;", "", KernelError, "race"),
    "a missing barrier in attention": ("attention", (8, 0), r"bar\.sync 0;", "", KernelError, "race"),
    "a missing wait for copies": (
        "linear",
        (8, 0),
        r"wait_group 1;",
        "wait_group 2;",
        KernelError,
        "cp.async",
    ),
    "a missing fence": ("linear", (9, 0), r"fence\.proxy\.async\S*;", "", KernelError, "fence"),
    "a wrong fragment index": (
        "linear",
        (8, 0),
        r"(ldmatrix\S+ \{%r\d+),(%r\d+),(%r\d+)",
        r"\1,\3,\2",
        AssertionError,
        "over its bound",
    ),
    "an edge off by one": (
        "elementwise",
        (8, 0),
        r"setp\.lt\.u32",
        "setp.le.u32",
        (AssertionError, KernelError),
        None,
    ),
    "no edge at all": ("embed", (8, 0), r"@inside ", "", KernelError, "outside"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, emulate, monkeypatch):
    name, capability, pattern, replacement, error, message = FAULTS[fault]
    sound = launch.ptx_of
    monkeypatch.setattr(launch, "ptx_of", lambda *job: re.sub(pattern, replacement, sound(*job)))
    emulate(capability=capability)
    with pytest.raises(error, match=message):
        check_kernel(name, get_backend("cuda", "bfloat16"), 4)
