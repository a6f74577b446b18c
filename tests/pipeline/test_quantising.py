import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numbaformer as nf
from numbaformer.cli import main
from tests.pipeline.untrained import untrained

TEXTS = ["Why do we work?", "We"]


@pytest.fixture
def folder(tmp_path):
    untrained("lm", width=256, ffn_width=1000, max_length=32).save(tmp_path / "model")
    return tmp_path / "model"


def written(pipe):
    return pipe.predict_details(TEXTS, max_new_tokens=4)


def edit(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("task", ["translate", "lm", "mlm", "classify", "tag", "embed"])
def test_a_quantised_folder_gives_what_its_source_gives_in_that_precision(task, precision, tmp_path):
    untrained(task, width=40, max_length=32, tie_embeddings=task != "translate").save(tmp_path / "in")
    nf.quantize(tmp_path / "in", tmp_path / "out", precision)
    pipes = nf.load(tmp_path / "in", precision=precision), nf.load(tmp_path / "out"), nf.load(tmp_path / "in")
    expected, found, exact = (
        pipe.embed(TEXTS).tolist() if task == "embed" else pipe.predict_details(["We\t<mask>."])
        for pipe in pipes
    )
    assert found == expected != exact


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.27), ("int4", 0.16)])
def test_it_is_small_and_its_weights_are_held_once(folder, tmp_path, precision, share):
    written(nf.quantize(folder, tmp_path / "out", precision))
    sizes = [(each / "model.safetensors").stat().st_size for each in (folder, tmp_path / "out")]
    assert sizes[1] < share * sizes[0]
    tracemalloc.start()
    pipe = nf.load(tmp_path / "out")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.2 * sizes[1]
    assert pipe.model.output.storage == "int8"


def test_it_can_be_trained_and_exported_from_its_rounded_weights_and_its_file_never_changes(folder, tmp_path):
    pipe, exact = nf.quantize(folder, tmp_path / "out", "int4"), nf.load(folder).model.weights()
    stored, name = (
        (tmp_path / "out/model.safetensors").read_bytes(),
        "decoder.blocks.0.attention.output.weight",
    )
    assert np.isclose(pipe.model.weights()[name], nf.reference.int4_rounded(exact[name])).mean() > 0.995
    nf.export.to_onnx(nf.load(tmp_path / "out"), tmp_path / "onnx")
    before = written(pipe)
    pipe.model.load_weights({name: 2 * values for name, values in exact.items()})
    assert written(pipe) != before == written(nf.load(tmp_path / "out"))
    assert (tmp_path / "out/model.safetensors").read_bytes() == stored
    (text := tmp_path / "text.txt").write_text("We work.\n" * 50)
    nf.train("lm", text, from_=tmp_path / "out", out=tmp_path / "run", steps=1, progress=False)
    assert nf.load(tmp_path / "run").engine.precision == "float32"


@pytest.mark.parametrize("width", [16, 64])
def test_panels_of_any_processors_width_load(folder, tmp_path, width):
    expected = written(nf.quantize(folder, tmp_path / "out", "int4"))
    outputs = {name: len(values) for name, values in nf.load(folder).model.weights().items()}

    def recut(tensors):
        for name in (name for name in outputs if name not in tensors):
            panels, scales, count = tensors[f"{name}.panels"], tensors[f"{name}.scales"], outputs[name]
            rows = np.pad(np.hstack(list(panels))[:, :count], ((0, 0), (0, -count % width)))
            tensors[f"{name}.panels"] = np.stack(np.hsplit(rows, rows.shape[1] // width))
            tensors[f"{name}.scales"] = np.pad(scales[:count], (0, -count % width))

    edit(tmp_path / "out", recut)
    assert written(nf.load(tmp_path / "out")) == expected


TABLE = "embedding.table"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda found: found.update({f"{TABLE}.panels": found[f"{TABLE}.panels"][1:]}),
            "is not int4 of shape",
        ),
        (lambda found: found.update({f"{TABLE}.panels": found[f"{TABLE}.panels"].ravel()}), "is not int4"),
        (lambda found: found.update({f"{TABLE}.scales": found[f"{TABLE}.scales"][1:]}), "is not int4"),
        (lambda found: found.pop(f"{TABLE}.scales"), "no F32 tensor embedding.table.scales"),
        (lambda found: found.pop(f"{TABLE}.panels"), "no weight embedding.table"),
        (lambda found: found.update(extra=np.zeros(3, np.float32)), "extra is not in the model"),
    ],
)
def test_a_damaged_file_is_refused_before_a_kernel_reads_it(folder, tmp_path, change, message):
    nf.quantize(folder, tmp_path / "out", "int4")
    edit(tmp_path / "out", change)
    with pytest.raises(nf.InputError, match=message):
        nf.load(tmp_path / "out")


@pytest.mark.parametrize(("precision", "message"), [("int8", "is not int8"), ("int2", "precision of 'int2'")])
def test_a_configuration_that_names_another_precision_is_refused(folder, tmp_path, precision, message):
    nf.quantize(folder, tmp_path / "out", "int4")
    config = tmp_path / "out/config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"precision": precision}))
    with pytest.raises(nf.InputError, match=message):
        nf.load(tmp_path / "out")


def test_the_command_prints_the_cost_and_replaces_nothing(folder, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS))

    def quantize(source, out, *more):
        with pytest.raises(SystemExit) as stopped:
            main(["quantize", str(source), "--out", str(out), *map(str, more)])
        return stopped.value.code, "".join(capsys.readouterr())

    status, said = quantize(folder, tmp_path / "out", "--precision", "int4", "--valid", text)
    assert (status, "perplexity on text.txt" in said, "MB in int4" in said) == (0, True, True)
    assert quantize(folder, folder)[0] == 1
    assert "in int4 already" in quantize(tmp_path / "out", tmp_path / "again")[1]
    assert "not to 'bfloat16'" in quantize(folder, tmp_path / "again", "--precision", "bfloat16")[1]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "out", "text.txt"]
