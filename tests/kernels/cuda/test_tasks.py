"""A few steps of every task. The interpreter is too slow for them, so without a GPU the kernels are
skipped, and only the host's code is tried."""

import json
import tomllib
from pathlib import Path

import pytest

pytest.importorskip("clevercsv", reason="whole tasks need numbaformer installed with its dependencies")
pytest.importorskip("transformers", reason="it writes the checkpoints")
pytest.importorskip("sentencepiece", reason="Marian's tokenizer needs it")

import numbaformer as nf
from numbaformer.text.grammar import sentence_pairs
from tests.pretrained.checkpoints import edit, make

CASES = Path(__file__).parents[2] / "cases"
PAIRS = sentence_pairs()[::40]
BERT, T5, QWEN = ("Bert", "Model"), ("T5", "ForConditionalGeneration"), ("Qwen2", "ForCausalLM")
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
JOBS = {
    "translate": ("translate", PAIRS, None, {"sampled_softmax": 16, "batch_size": 2}),
    "lstm": ("translate", PAIRS, None, {"preset": "lstm", "layers": 1}),
    "t5": ("translate", [(english, english[::-1]) for english, _ in PAIRS], T5, {"accumulate": 2}),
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
def test_the_hosts_code_reaches_the_end(job, idle, tmp_path):
    launches = idle()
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


@pytest.mark.parametrize(
    ("megabytes", "options", "expected"),
    [(1000, {}, (32, 1)), (8, {}, (16, 2)), (1000, {"accumulate": 2}, (16, 2))],
)
def test_fine_tuning_accumulates_only_what_the_gpu_cannot_hold(megabytes, options, expected, idle, tmp_path):
    idle(memory_limit=megabytes << 20)
    make(start := tmp_path / "start", *BERT, max_position_embeddings=96)
    rows, run = [(f"{'x ' * 80}{i}", "yz"[i % 2]) for i in range(700)], tmp_path / "run"
    nf.train("classify", rows, from_=start, out=run, steps=2, probe=False, device="cuda", **options)
    used = tomllib.loads((run / "run.toml").read_text())
    assert (used["batch_size"], used["accumulate"]) == expected


@pytest.mark.parametrize(("start", "little"), [(BERT, 4), (T5, 100), (QWEN, 20)])
def test_a_gpu_with_more_memory_predicts_in_fewer_batches(start, little, idle, tmp_path):
    def launches_in(megabytes):
        launches, pipe = idle(memory_limit=megabytes << 20), nf.load(tmp_path, device="cuda")
        found = pipe.embed(texts) if start == BERT else pipe.predict(texts, max_new_tokens=3)
        assert len(found) == len(texts)
        return len(launches)

    make(tmp_path, *start)
    texts = [f"a b {i}" for i in range(4100)]
    assert launches_in(little) > 3 * launches_in(4000)
