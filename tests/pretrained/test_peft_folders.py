"""An adapter's folder lies over its base model's, and gives what peft and its kin make of it."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import numbaformer as nf
from tests.pretrained.checkpoints import LETTERS, assert_close, edit, make
from tests.pretrained.test_adapters import PAIRS, our_outputs, their_outputs
from tests.pretrained.test_modules import list_modules
from tests.tasks.little_data import labelled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LLAMA, GPT2 = ("Llama", "ForCausalLM"), ("GPT2", "LMHeadModel")
T5, BERT = ("T5", "ForConditionalGeneration"), ("Bert", "ForMaskedLM")


def save_adapter(base, folder, **options):
    """Every weight that peft would train is moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


def reloaded(folder, family, head, **options):
    return getattr(transformers, family + head).from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA, {"modules_to_save": ["embed_tokens"]}),
        (LLAMA, {"modules_to_save": ["lm_head"]}),
        (LLAMA, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (LLAMA, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (LLAMA, {"modules_to_save": ["k_proj"]}),
        (LLAMA, {"target_modules": ["embed_tokens", "q_proj"]}),
        (LLAMA, {"target_modules": ["lm_head"]}),
        (LLAMA, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            LLAMA,
            {"use_dora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"^model\..*v_proj": 20}},
        ),
        (GPT2, {"modules_to_save": ["wte"]}),
        (GPT2, {"modules_to_save": ["attn.c_proj", "c_fc", "wpe"], "bias": "all"}),
        (GPT2, {"lora_bias": True}),
        (GPT2, {"use_dora": True}),
        (T5, {"modules_to_save": ["lm_head"]}),
        (T5, {"modules_to_save": ["shared"]}),
        (BERT, {"modules_to_save": ["decoder"]}),
        (("Roberta", "Model"), {"modules_to_save": ["position_embeddings"], "target_modules": ["dense"]}),
    ],
    ids=str,
)
def test_an_adapter_of_a_tied_model_gives_pefts_logits(model, options, tmp_path):
    make(tmp_path / "in", *model, tie_word_embeddings=True)
    theirs = save_adapter(reloaded(tmp_path / "in", *model), tmp_path / "adapter", **options)
    expected, pipe = their_outputs(theirs, model == T5), nf.load(tmp_path / "adapter")
    pipe.to_transformers(tmp_path / "out")
    assert_close(our_outputs(pipe), expected)
    assert_close(their_outputs(reloaded(tmp_path / "out", *model), model == T5).detach(), expected)


def test_two_tables_in_one_translator_are_refused_by_name(tmp_path):
    make(tmp_path / "in", *T5)
    save_adapter(reloaded(tmp_path / "in", *T5), tmp_path / "adapter", modules_to_save=["embed_tokens"])
    with pytest.raises(nf.InputError, match=r"embed_tokens.* differ, by modules_to_save"):
        nf.load(tmp_path / "adapter")


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_an_adapters_own_tokens_and_template_are_used(saved, tmp_path):
    make(tmp_path / "in", "Qwen2", "ForCausalLM")
    (tmp_path / "in/chat_template.jinja").write_text("base {{ messages[0].content }}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "in")
    tokenizer.add_tokens([f"<new{i}>" for i in range(20)])
    tokenizer.chat_template = "<new19>{{ messages[0].content }}<new3>"
    base = reloaded(tmp_path / "in", "Qwen2", "ForCausalLM")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = save_adapter(base, tmp_path / "adapter", task_type="CAUSAL_LM", modules_to_save=saved)
    tokenizer.save_pretrained(tmp_path / "adapter")

    pipe, messages = nf.load(tmp_path / "adapter"), [{"role": "user", "content": "a b"}]
    assert pipe.task.chat_layout.prompt(messages) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert_close(our_outputs(pipe), their_outputs(theirs))


def test_a_template_alone_hides_the_base_models(tmp_path):
    make(tmp_path / "in", *LLAMA)
    (tmp_path / "in/chat_template.jinja").write_text("base")
    save_adapter(reloaded(tmp_path / "in", *LLAMA), tmp_path / "adapter")
    assert nf.load(tmp_path / "adapter").task.chat_template == "base"
    edit(tmp_path / "adapter", "tokenizer_config.json", chat_template="own")
    assert nf.load(tmp_path / "adapter").task.chat_template == "own"


def test_an_embedders_adapter_has_its_own_pooling_and_prompts(tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    model = SentenceTransformer(str(tmp_path / "in"), prompts={"query": "q: "}, default_prompt_name="query")
    model.add_adapter(peft.LoraConfig(r=2, task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    edit(tmp_path / "adapter", "1_Pooling/config.json", pooling_mode="cls")
    expected = SentenceTransformer(str(tmp_path / "adapter")).encode(["a b", "c"])
    assert_close(nf.load(tmp_path / "adapter").embed(["a b", "c"]), expected)


def test_an_adapter_beside_whole_weights_is_applied_to_them(tmp_path):
    make(tmp_path / "in", *LLAMA)
    theirs = save_adapter(reloaded(tmp_path / "in", *LLAMA), tmp_path / "in")
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert_close(our_outputs(nf.load(tmp_path / "moved")), their_outputs(theirs))


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_adapters_labels_and_their_kind_are_its_own(is_whole, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    own = {"id2label": dict(enumerate("abcd")), "problem_type": "multi_label_classification"}
    base = reloaded(tmp_path / "in", "Bert", "ForSequenceClassification", **own)
    theirs = save_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS").eval()
    if is_whole:
        base.config.save_pretrained(tmp_path / "adapter")
    edit(tmp_path / "adapter", **own)
    pipe = nf.load(tmp_path / "adapter")
    expected = theirs(input_ids=torch.tensor([pipe.tokenizer.encode("x y")])).logits[0].sigmoid().tolist()
    found = pipe.predict_details(["x y"])[0]["probabilities"]
    assert found == pytest.approx(dict(zip("abcd", expected, strict=True)), abs=1e-4)


@pytest.mark.parametrize(("kind", "head", "outputs"), [("SEQ_CLS", "Sequence", 1), ("TOKEN_CLS", "Token", 5)])
def test_an_adapter_puts_its_head_on_an_embedder(kind, head, outputs, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    list_modules(tmp_path / "in", "Transformer", "Pooling")
    base = reloaded(tmp_path / "in", "Bert", f"For{head}Classification", num_labels=outputs)
    theirs = save_adapter(base, tmp_path / "adapter", task_type=kind)
    assert_close(our_outputs(nf.load(tmp_path / "adapter")), their_outputs(theirs))


def test_a_classifier_on_a_language_model_is_refused_by_name(tmp_path):
    make(tmp_path / "in", *LLAMA)
    base = reloaded(tmp_path / "in", "Llama", "ForSequenceClassification")
    save_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.raises(nf.InputError, match="'SEQ_CLS' is not supported for llama"):
        nf.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("task", "model", "auto", "options"),
    [
        ("classify", ("Bert", "Model"), "AutoModelForSequenceClassification", {"num_labels": 3}),
        ("classify", ("Roberta", "Model"), "AutoModelForSequenceClassification", {"num_labels": 3}),
        ("chat", LLAMA, "AutoModelForCausalLM", {}),
    ],
)
def test_transformers_auto_classes_load_what_we_train(task, model, auto, options, tmp_path):
    make(tmp_path / "in", *model)
    rows = labelled(24) if task == "classify" else PAIRS
    pipe = nf.train(task, rows, out=tmp_path / "run", from_=tmp_path / "in", lora=2, steps=4, lr=0.02)
    theirs = getattr(transformers, auto).from_pretrained(tmp_path / "run", **options)
    assert_close(our_outputs(pipe), their_outputs(theirs))


@pytest.mark.parametrize("lora", [None, 2])
def test_a_vocabulary_that_has_grown_goes_to_transformers_and_peft(lora, tmp_path):
    make(tmp_path / "in", *T5, vocab_size=len(LETTERS) + 14)
    rows, run = [(f"the {i}", f"{{a: {i}}}") for i in range(20)], tmp_path / "run"
    pipe = nf.train("translate", rows, out=run, from_=tmp_path / "in", lora=lora, steps=4, lr=0.02)
    size = pipe.model.config.vocab_size
    assert size > len(LETTERS) + 14
    nf.load(run).to_transformers(tmp_path / "out")
    assert_close(our_outputs(pipe), their_outputs(reloaded(tmp_path / "out", *T5), True))
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("{a}")["input_ids"]
    assert ids == pipe.tokenizer.encode("{a}")
    if lora:
        base = reloaded(tmp_path / "in", *T5)
        base.resize_token_embeddings(size, mean_resizing=False)
        assert_close(our_outputs(pipe), their_outputs(peft.PeftModel.from_pretrained(base, run), True))


def test_peft_finds_no_adapter_where_it_would_give_other_logits(tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    run = tmp_path / "run"
    pipe = nf.train("classify", labelled(24), out=run, from_=tmp_path / "in", lora=2, probe=True, steps=2)
    assert_close(our_outputs(nf.load(run)), our_outputs(pipe))
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        peft.PeftConfig.from_pretrained(str(run), local_files_only=True)


def test_an_adapter_lies_on_a_quantised_folder(tmp_path):
    make(tmp_path / "in", *LLAMA, tie_word_embeddings=True)
    nf.quantize(tmp_path / "in", tmp_path / "small", "int4")
    pipe = nf.train("chat", PAIRS, out=tmp_path / "run", from_=tmp_path / "small", lora=2, steps=2)
    np.testing.assert_equal(nf.load(tmp_path / "run").model.weights(), pipe.model.weights())


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("is_described", [True, False])
def test_a_run_that_stopped_before_its_first_model_says_how_to_finish(lora, is_described, tmp_path):
    make(tmp_path / "in", *LLAMA)
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": a, "answer": b} for a, b in PAIRS]))
    run = tmp_path / "run"
    nf.train("chat", tmp_path / "rows.json", out=run, from_=tmp_path / "in", lora=lora, steps=1)
    for file in [*run.glob("*model.safetensors"), *([] if is_described else run.glob("*.json"))]:
        file.unlink()
    with pytest.raises(nf.InputError, match=r"is unfinished.*`numbaformer train chat --out \S+ --resume`"):
        nf.load(run)
