"""optimum as a client, on request: `pytest tests/export/test_clients.py --optimum PYTHON`.

PYTHON is that of an environment with `optimum-onnx[onnxruntime]`, which pins an old transformers.
"""

import json
import subprocess

import pytest

import numbaformer as nf
from tests.pretrained.checkpoints import make

TEXTS = ["Why do we work?", "we read"]
OPTIMUM = """
import json, sys
from optimum import onnxruntime
from transformers import AutoTokenizer

task, folder, *texts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
if task == "classify":
    model = onnxruntime.ORTModelForSequenceClassification.from_pretrained(folder)
    shares = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(1)
    found = [{"label": model.config.id2label[int(row.argmax())], "score": float(row.max())} for row in shares]
else:
    model = onnxruntime.ORTModelForCausalLM.from_pretrained(folder, file_name="model.onnx")
    prompts = [tokenizer(text, return_tensors="pt", return_token_type_ids=False) for text in texts]
    found = [model.generate(**each, max_new_tokens=8, do_sample=False)[0].tolist() for each in prompts]
print(json.dumps(found))
"""


def exported(pipes, task, origin, folder):
    if origin:
        make(folder / "in", origin, {"classify": "ForSequenceClassification", "lm": "LMHeadModel"}[task])
    pipe = nf.load(folder / "in") if origin else pipes[task]
    return pipe, nf.export.to_onnx(pipe, folder / "out").folder


def answer(*command):
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def labelled(pipe):
    details = pipe.predict_details(TEXTS)
    return [
        {"label": each["prediction"], "score": pytest.approx(each["confidence"], abs=1e-4)}
        for each in details
    ]


@pytest.mark.parametrize(
    ("task", "origin"), [("classify", None), ("classify", "Bert"), ("lm", None), ("lm", "GPT2")]
)
def test_optimum_gives_our_results(task, origin, request, tmp_path):
    if not (python := request.config.getoption("--optimum")):
        pytest.skip("it needs --optimum PYTHON")
    pipe, folder = exported(request.getfixturevalue("pipes"), task, origin, tmp_path)
    found, prompts = answer(python, "-c", OPTIMUM, task, folder, *TEXTS), pipe.tokenizer.encode_batch(TEXTS)
    if task == "classify":
        assert found == labelled(pipe)
    else:
        assert found == [
            ids + new
            for ids, new in zip(prompts, nf.generate(pipe.model, prompts, max_new_tokens=8), strict=True)
        ]
