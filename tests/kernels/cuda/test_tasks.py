"""A few steps of every task. The interpreter is too slow for them, so without a GPU the kernels are
skipped, and only the host's code is tried."""

import json
from pathlib import Path

import pytest

pytest.importorskip("clevercsv", reason="whole tasks need numbaformer installed with its dependencies")
pytest.importorskip("transformers", reason="it writes the checkpoints")
pytest.importorskip("sentencepiece", reason="Marian's tokenizer needs it")

import numbaformer as nf
from numbaformer.kernels.cuda.runtime import launch
from numbaformer.text.grammar import sentence_pairs
from tests.pretrained.checkpoints import edit, make

CASES = Path(__file__).parents[2] / "cases"
PAIRS = sentence_pairs()[::40]
BERT, T5, QWEN = ("Bert", "Model"), ("T5", "ForConditionalGeneration"), ("Qwen2", "ForCausalLM")
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
JOBS = {
    "translate": ("translate", PAIRS, None, {"sampled_softmax": 16, "batch_size": 2}),
    "lstm": ("translate", PAIRS, None, {"preset": "lstm", "layers": 1}),
    "t5": ("translate", PAIRS, T5, {"accumulate": 2}),
    "classify": ("classify", CASES / "small.csv", BERT, {}),
    "several labels": ("classify", CASES / "several.jsonl", BERT, {"lora": 4}),
    "score": ("score", CASES / "scores.tsv", BERT, {}),
    "embed": ("embed", CASES / "qa.csv", BERT, {}),
    "tag": ("tag", CASES / "pos.conllu", BERT, {"freeze": 1}),
    "chat": ("chat", CASES / "chat.jsonl", QWEN, {"lora": 4}),
    "lm": ("lm", CASES / "posts.txt", None, {"layers": 1}),
    "mlm": ("mlm", CASES / "posts.txt", None, {"layers": 1}),
}


def train(job, folder, device, precision):
    """The pipeline, and each step's loss."""
    task, data, start, options = JOBS[job]
    if start:
        make(folder / "start", *start, **({} if start == T5 else {"max_position_embeddings": 96}))
        if task == "chat":
            edit(folder / "start", "tokenizer_config.json", chat_template=TEMPLATE, eos_token="</s>")
        options = {**options, "from_": folder / "start"}
    out = folder / device
    pipe = nf.train(task, data, valid=data, out=out, steps=4, device=device, precision=precision, **options)
    pipe.evaluate(data)
    pipe.save(folder / f"saved from {device}")
    return pipe, [json.loads(line)["loss"] for line in (out / "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("job", JOBS)
def test_the_hosts_code_reaches_the_end(job, emulate, monkeypatch, tmp_path):
    driver, launches = emulate(capability=(9, 0)), []
    monkeypatch.setattr(launch, "ptx_of", lambda *_: "")
    monkeypatch.setattr(driver, "load", lambda *_: None)
    monkeypatch.setattr(driver, "launch", lambda *call: launches.append(call))
    monkeypatch.setattr(driver, "download", lambda array, _: array.fill(array.dtype.kind != "u"))
    pipe, losses = train(job, tmp_path, "cuda", "bfloat16")
    assert (pipe.model.device, len(losses)) == ("cuda", 4)
    assert len(launches) > 100


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("job", JOBS)
def test_a_task_follows_the_cpu(real_gpu, job, precision, tolerance, tmp_path):
    pipe, losses = train(job, tmp_path, "cuda", precision)
    assert losses == pytest.approx(train(job, tmp_path, "cpu", "float32")[1], rel=tolerance, abs=tolerance)
    data = JOBS[job][1]
    on_cpu, on_gpu = (nf.load(tmp_path / "cuda", device=device).evaluate(data) for device in ("cpu", "cuda"))
    scores = {name: score for name, score in on_cpu.items() if isinstance(score, float)}
    assert {name: on_gpu[name] for name in scores} == pytest.approx(scores, rel=1e-3, abs=1e-2)
    nf.export.to_onnx(pipe, tmp_path / "onnx")  # which holds ONNX Runtime's outputs to the GPU's
