import pytest

from numbaformer.kernels import PRECISIONS
from numbaformer.kernels.cuda import recurrence
from numbaformer.kernels.cuda.runtime import launch
from numbaformer.kernels.cuda.runtime.launch import Variant, ptx_of
from tests.kernels.cuda.catalogue import ATTENTION, CHOICES, DEFINITIONS, PRODUCTS, assemble, spilled_bytes

CAPABILITIES = [(8, 0), (9, 0)]
HOT = [
    (definition, choices)
    for definition, options in PRODUCTS.items()
    for choices in options
    if definition not in ATTENTION or choices[0].size <= 64
]


def name(value):
    return getattr(value, "__name__", str(value))


def architecture(capability):
    return {(7, 5): "sm_75", (8, 0): "sm_80", (9, 0): "sm_90a"}[capability]


@pytest.mark.parametrize(("precision", "aligned"), [("bfloat16", True), ("float32", False)])
@pytest.mark.parametrize("definition", DEFINITIONS, ids=name)
def test_every_kernel_assembles_for_turing_ampere_and_hopper(definition, precision, aligned):
    for capability in [(7, 5), *CAPABILITIES]:
        ptx = ptx_of(definition, Variant(precision, capability, aligned), *CHOICES.get(definition, [()])[0])
        assert assemble(ptx, architecture(capability))[0].startswith(b"\x7fELF")
        assert ".version 8.0" in ptx  # so the assembler has refused anything newer than CUDA 12.0's
        assert ".f64" not in ptx  # consumer GPUs are 64 times slower at it


@pytest.mark.parametrize("capability", CAPABILITIES, ids=name)
@pytest.mark.parametrize(("definition", "choices"), HOT, ids=name)
def test_hot_kernels_use_tensor_cores_and_spill_nothing(definition, choices, capability):
    ptx = ptx_of(definition, Variant("bfloat16", capability, True), *choices)
    warp_groups = capability == (9, 0) and (definition not in ATTENTION or choices[0][:2] == (64, False))
    assert ("wgmma.mma_async" if warp_groups else "mma.sync.aligned.m16n8k16") in ptx
    assert "cp.async.cg" in ptx
    report = assemble(ptx, architecture(capability))[1]
    assert spilled_bytes(report) == 0
    assert "serialized" not in report


@pytest.mark.parametrize("definition", [recurrence.recur_kernel, recurrence.recur_backward_kernel], ids=name)
def test_the_lstms_kernels_spill_nothing(definition):
    ptx = ptx_of(definition, Variant("bfloat16", (8, 0), True), 4)
    assert spilled_bytes(assemble(ptx, "sm_80")[1]) == 0


@pytest.mark.parametrize("definition", PRODUCTS, ids=name)
def test_only_tf32_puts_float32_through_the_tensor_cores(definition):
    exact, rounded = (
        ptx_of(definition, Variant(p, (9, 0), True), *CHOICES[definition][0]) for p in ("float32", "tf32")
    )
    assert "mma." not in exact
    assert "tf32.tf32" in rounded


def test_every_kernel_fits_the_shared_memory_of_the_smallest_supported_gpu():
    sizes = [
        definition(Variant(precision, (8, 6), aligned), *choices).shared_bytes
        for definition in DEFINITIONS
        for choices in CHOICES.get(definition, [()])
        for precision in PRECISIONS["cuda"]
        for aligned in (False, True)
    ]
    assert max(sizes) <= 99 * 1024


def test_cached_ptx_is_used_until_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    job = DEFINITIONS[0], Variant("float32", (8, 0), True)
    ptx_of(*job)
    (cached,) = tmp_path.rglob("*.ptx")
    cached.write_text("from the cache")
    assert ptx_of(*job) == "from the cache"

    read_bytes = launch.Path.read_bytes
    monkeypatch.setattr(
        launch.Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path.name == "maths.py")
    )
    monkeypatch.setattr(launch, "_source_digest", launch._source_digest.__wrapped__)
    assert ".entry" in ptx_of(*job)


def test_kernels_compile_with_nowhere_to_cache_them(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert ".entry" in ptx_of(DEFINITIONS[0], Variant("float32", (8, 0), True))


def test_a_read_only_cache_is_read_and_new_ptx_goes_to_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "image"))
    monkeypatch.setattr(launch.AppDirs, "user_cache_dir", str(tmp_path / "home"))
    ptx_of(DEFINITIONS[0], Variant("float32", (8, 0), True))
    (cached,) = tmp_path.rglob("*.ptx")
    cached.write_text("from the cache")
    monkeypatch.setattr(launch.os, "access", lambda *_: False)
    assert ptx_of(DEFINITIONS[0], Variant("float32", (8, 0), True)) == "from the cache"
    ptx_of(DEFINITIONS[0], Variant("float32", (8, 0), False))
    assert len(list((tmp_path / "home").rglob("*.ptx"))) == 1
