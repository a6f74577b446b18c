"""GGUF files, read by the gguf library and run by a real llama.cpp, if `llama-server` is on PATH."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import numbaformer as nf
from numbaformer.core.logits import log_softmax
from numbaformer.text.demo_sentences import sentence_pairs
from tests.pretrained.checkpoints import make

TEXTS = ["Why do we work?", "I've 1234 apples,\n\n  and   you?", "我们为什么工作？ 😀"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 420, "max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
CHECKPOINTS = {
    "gpt2": ("GPT2", "LMHeadModel", {"n_embd": 64, "n_head": 4, "vocab_size": 420, "n_positions": 128}),
    "llama": ("Llama", "ForCausalLM", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", "ForCausalLM", SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "sentencepiece": ("Llama", "ForCausalLM", SIZES),
    "qwen2": ("Qwen2", "ForCausalLM", SIZES),
    "qwen3": ("Qwen3", "ForCausalLM", SIZES | {"head_dim": 32}),
}
CHAT = [
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "So."},
    {"role": "user", "content": "好"},
]


def checkpoint(folder, name):
    """With a vocabulary whose merges matter."""
    family, head, changes = CHECKPOINTS[name]
    make(folder, family, head, **changes)
    texts, special = (
        [text for text, _ in sentence_pairs()[::20]] + ["1234  "] * 50,
        ["<unk>", "<s>", "</s>", "<|endoftext|>"],
    )
    tokenizer = Tokenizer(models.BPE(byte_fallback=name == "sentencepiece"))
    if name == "sentencepiece":
        tokenizer.pre_tokenizer, special = (
            pre_tokenizers.Metaspace(),
            special + [f"<0x{i:02X}>" for i in range(256)],
        )
        trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, show_progress=False)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
    tokenizer.train_from_iterator(texts, trainer)
    specification = json.loads(tokenizer.to_str())
    (folder / "tokenizer.json").write_text(
        json.dumps(specification | {"added_tokens": specification["added_tokens"][:4]})
    )
    return nf.load(folder)


@contextmanager
def llama_cpp(file):
    if not shutil.which("llama-server"):
        pytest.skip("it needs llama.cpp's llama-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path, **body):
        with urlopen(Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())) as answer:
            return json.load(answer)

    command = ["llama-server", "-m", file, "--port", str(port), "-t", "1", "-np", "1", "--log-disable"]
    with subprocess.Popen(command) as process:
        try:
            while True:
                assert process.poll() is None, "llama.cpp cannot load it"
                with suppress(OSError):
                    post("/tokenize", content="a")
                    break
                time.sleep(0.05)
            yield post
        finally:
            process.kill()


@pytest.mark.parametrize(("name", "int8"), [*((name, False) for name in CHECKPOINTS), ("llama", True)])
def test_llama_cpp_gives_our_tokens_and_probabilities(name, int8, tmp_path):
    pipe = checkpoint(tmp_path / "in", name)
    with llama_cpp(pipe.to_gguf(tmp_path / "out", int8)) as post:
        for text in TEXTS:
            ids = pipe.task.encode(text).inputs
            assert post("/tokenize", content=text, add_special=True)["tokens"] == ids
            expected = log_softmax(pipe.engine.logits([ids]))[-1]
            letter = pipe.tokenizer.encode("e", special_tokens=False)[
                -1
            ]  # it reports on whole characters only
            answer = post(
                "/completion", prompt=ids, n_predict=1, n_probs=8, temperature=0, logit_bias=[[letter, 99]]
            )
            found = {
                each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]
            }
            assert expected.argmax() in found
            assert list(found.values()) == pytest.approx(expected[list(found)], abs=0.15 if int8 else 0.02)


def test_an_adapter_is_merged_and_its_chat_template_goes_along(command, tmp_path):
    checkpoint(tmp_path / "base", "llama")
    rows = [(f"Why {i}?", "We work.") for i in range(16)]
    pipe = nf.train("chat", rows, from_="base", lora=4, steps=60, lr=0.02, out="tuned", progress=False)
    done = command("export tuned --format gguf --out My.Model")
    assert "ollama create my-model -f Modelfile" in done.output
    assert sorted(path.name for path in (tmp_path / "My.Model").iterdir()) == [
        "Modelfile",
        "README.md",
        "my-model.gguf",
    ]
    assert '{{ "User:\\n" }}' in (tmp_path / "My.Model/Modelfile").read_text()
    with llama_cpp(tmp_path / "My.Model/my-model.gguf") as post:
        assert post("/apply-template", messages=CHAT)["prompt"] == pipe.task.chat_layout.text(CHAT)
        asked = [{"role": "user", "content": "Why 3?"}]
        [choice] = post("/v1/chat/completions", messages=asked, temperature=0, max_tokens=20)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (pipe.chat(asked), "stop")


@pytest.mark.parametrize(("int8", "kind", "error"), [(False, "F16", 1e-3), (True, "Q8_0", 1e-2)])
def test_the_file_holds_the_weights(int8, kind, error, tmp_path):
    pipe = checkpoint(tmp_path / "in", "qwen2")
    tensors = {each.name: each for each in gguf.GGUFReader(pipe.to_gguf(tmp_path / "out", int8)).tensors}
    found, expected = (
        tensors["blk.1.ffn_down.weight"],
        pipe.model.decoder.blocks[1].feed_forward.contract.weight.numpy(),
    )
    assert (found.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (kind, "F32")
    np.testing.assert_allclose(gguf.dequantize(found.data, found.tensor_type), expected, atol=error)


@pytest.mark.parametrize(("family", "head"), [("T5", "ForConditionalGeneration"), ("Bert", "ForMaskedLM")])
def test_any_other_model_is_refused_by_name(family, head, command, tmp_path):
    make(tmp_path / "in", family, head)
    done = command("export in --format gguf --out out")
    assert f"This is a {family.lower()} model" in done.errors
    assert "--int4 is not for --format gguf" in command("export in --format gguf --int4 --out out").errors
    assert not (tmp_path / "out").exists()


def test_a_vocabulary_that_llama_cpp_would_cut_otherwise_is_refused(tmp_path):
    checkpoint(tmp_path / "in", "gpt2")
    (tmp_path / "in/tokenizer_config.json").write_text('{"add_prefix_space": true}')
    with pytest.raises(nf.InputError, match="add_prefix_space"):
        nf.load(tmp_path / "in").to_gguf(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_tuned_smollm2_gives_our_greedy_answer(request, tmp_path):
    if not request.config.getoption("--downloads"):
        pytest.skip("it needs --downloads")
    rows = [(f"What is {i} plus one?", f"Arr, that be {i + 1}.") for i in range(32)]
    options = {"from_": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 8, "steps": 12, "progress": False}
    nf.train("chat", rows, out=tmp_path / "tuned", **options)
    pipe = nf.load(tmp_path / "tuned")
    with llama_cpp(pipe.to_gguf(tmp_path / "out")) as post:
        for text in (*TEXTS, "What is 40 plus one?", "Name three rivers."):
            assert post("/tokenize", content=text)["tokens"] == pipe.tokenizer.encode(text)
            asked = [{"role": "user", "content": text}]
            [choice] = post("/v1/chat/completions", messages=asked, temperature=0, max_tokens=24)["choices"]
            assert choice["message"]["content"] == pipe.chat(asked, max_new_tokens=24, temperature=0)
