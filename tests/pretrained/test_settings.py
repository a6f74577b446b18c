"""Each setting of a checkpoint is obeyed as transformers and sentence-transformers obey it, or is refused."""

import json
from datetime import date

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import numbaformer as nf
from tests.pretrained.checkpoints import assert_close, edit, make, outputs

TEXTS = ["Hello a World, 你好!", " it's  42 [T] a[T]b <mark> x", "a\n\n1"]
TOKENIZER = "tokenizer_config.json"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 40}
LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def resaved(folder, family, head="Model", markers=False, **changes):
    """With a `tokenizer.json`, as the current transformers writes one."""
    model = make(folder, family, head, **changes)
    tokenizer = getattr(transformers, f"{family}Tokenizer").from_pretrained(folder)
    if markers:
        tokenizer.add_special_tokens({"additional_special_tokens": ["[T]"]})
        tokenizer.add_tokens(["<mark>"])
    tokenizer.save_pretrained(folder)
    return model


def unigram(folder):
    make(folder, "XLMRoberta", "Model")
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece, -3.0) for piece in ("▁", "▁a", *"abs<>/", "▁it")] + [("<mask>", 0.0)]
    transformers.XLMRobertaTokenizer(vocab=pieces).save_pretrained(folder)


def assert_same_ids(folder):
    ours, theirs = nf.load(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.encode_batch(TEXTS) == theirs(TEXTS)["input_ids"]
    ids, _, second = ours.add_special_tokens(*ours.encode_batch(TEXTS[:2], special_tokens=False))
    pair = theirs(*TEXTS[:2])
    assert (ids, len(ids) - second) == (pair["input_ids"], sum(pair.get("token_type_ids", [])))


@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("Roberta", TOKENIZER, {"add_prefix_space": True}),
        ("GPT2", TOKENIZER, {"add_prefix_space": True, "add_bos_token": True}),
        ("Bert", TOKENIZER, {"do_lower_case": False}),
        ("Bert", TOKENIZER, {"tokenize_chinese_chars": False}),
        ("Bert", TOKENIZER, {"sep_token": "[MASK]"}),
        ("Bert", TOKENIZER, {"split_special_tokens": True}),
        ("Bert", TOKENIZER, {"model_input_names": ["input_ids", "attention_mask"]}),
        ("Bert", TOKENIZER, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("Bert", TOKENIZER, {"extra_special_tokens": ["[T]", "42"]}),
        ("Bert", "tokenizer.json", {"post_processor": None}),
        ("Roberta", "tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    ],
    ids=str,
)
def test_the_ids_are_those_of_transformers_before_and_after_writing_back(family, name, changes, tmp_path):
    resaved(tmp_path / "in", family, markers=True)
    edit(tmp_path / "in", name, **changes)
    assert_same_ids(tmp_path / "in")
    nf.load(tmp_path / "in").to_transformers(tmp_path / "out")
    assert_same_ids(tmp_path / "out")
    before, after = (nf.load(tmp_path / each).tokenizer.encode_batch(TEXTS) for each in ("in", "out"))
    assert before == after


@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_own_tokenizer_class_gives_transformers_ids(legacy, tmp_path):
    make(tmp_path, "Llama", "ForCausalLM")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, [("▁", "a")], legacy=legacy, add_bos_token=True)
    tokenizer.add_tokens(["[T]"])
    tokenizer.save_pretrained(tmp_path)
    assert_same_ids(tmp_path)


def test_a_control_token_stays_text_in_a_unigram_vocabulary(tmp_path):
    unigram(tmp_path)
    assert_same_ids(tmp_path)
    assert not {0, 1, 2} & set(nf.load(tmp_path).tokenizer.encode("a </s> <s>b", special_tokens=False))


@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("Bert", TOKENIZER, {"tokenizer_class": "BertJapaneseTokenizer"}),
        ("Bert", TOKENIZER, {"truncation_side": "middle"}),
        ("Bert", TOKENIZER, {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        ("Bert", "config.json", {"is_causal": True}),
        ("GPT2", "config.json", {"is_causal": False}),
        ("GPT2", "config.json", {"transformers_weights": "other.safetensors"}),
        ("GPT2", "generation_config.json", {"encoder_no_repeat_ngram_size": 3}),
        ("GPT2", "generation_config.json", {"sequence_bias": [[[5], 1.0]]}),
        ("GPT2", "generation_config.json", {"eos_token_id": "end"}),
    ],
    ids=str,
)
def test_a_setting_that_we_do_not_have_is_refused_by_name(family, name, changes, tmp_path):
    make(tmp_path, family, "Model")
    edit(tmp_path, name, **changes)
    with pytest.raises(nf.InputError, match=next(iter(changes))):
        nf.load(tmp_path)


def test_every_key_of_transformers_generation_settings_is_known(tmp_path, caplog):
    make(tmp_path, "GPT2", "LMHeadModel")
    for key in vars(transformers.GenerationConfig()):
        (tmp_path / "generation_config.json").write_text(json.dumps({key: 7}))
        try:
            nf.load(tmp_path)
        except nf.InputError as error:
            assert key in str(error)  # noqa: PT017
    assert "does not use" not in caplog.text


def test_a_stored_output_matrix_that_differs_is_used_though_the_config_ties_it(tmp_path):
    make(tmp_path / "in", "Llama", "ForCausalLM")
    edit(tmp_path / "in", tie_word_embeddings=True)
    nf.load(tmp_path / "in").to_transformers(tmp_path / "out")
    for folder in ("in", "out"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert_close(nf.load(tmp_path / "in").engine.logits([[5, 6, 7]]), outputs(theirs, [[5, 6, 7]]))


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.5}, {"min_new_tokens": 9}, {"max_length": 7}], ids=str
)
def test_generation_settings_and_every_end_token_are_obeyed_and_exported(settings, tmp_path):
    resaved(folder := tmp_path / "in", "GPT2", "LMHeadModel")
    pipe, prompt = nf.load(folder), "a b"
    ids = pipe.tokenizer.encode(prompt)
    [free] = nf.generate(pipe.model, [ids], max_new_tokens=30)
    ends = [4, list(dict.fromkeys(free))[1]]
    edit(
        folder,
        "generation_config.json",
        eos_token_id=ends,
        **(settings if "max_length" in settings else {"max_new_tokens": 12, **settings}),
    )
    written = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        .generate(torch.tensor([ids]))[0, len(ids) :]
        .tolist()
    )
    pipe = nf.load(folder)
    expected = "".join(pipe.tokenizer.spell([token for token in written if token not in ends], ids))
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    pipe.to_transformers(tmp_path / "back")
    for name in ("in", "onnx", "back"):
        assert nf.load(tmp_path / name).predict([prompt]) == [expected]
        assert json.loads((tmp_path / name / "generation_config.json").read_bytes())["eos_token_id"] == ends


def test_a_checkpoint_that_samples_does_so_unless_the_caller_says_otherwise(tmp_path):
    make(tmp_path, "GPT2", "LMHeadModel")
    plain = nf.load(tmp_path)
    edit(tmp_path, "generation_config.json", do_sample=True, temperature=2.0)
    pipe = nf.load(tmp_path)
    assert pipe.predict(["a"]) == plain.predict(["a"], temperature=2.0, top_k=50) != plain.predict(["a"])
    for options in ({"temperature": 0}, {"beams": 2}):
        assert pipe.predict(["a"], **options) == plain.predict(["a"], **options)


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ messages[0].content | trim }}{{ eos_token }}{{ pad_token }}",
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m | tojson }}{% break %}{% endfor %}",
        "{% for m in messages %}{%- generation -%} {{ m.content }} {% endgeneration %}{% endfor %}",
        "{{ tools }}{{ documents }}{{ messages[0].content }}",
    ],
)
def test_a_chat_template_gives_transformers_ids(template, tmp_path):
    resaved(tmp_path, "GPT2", "LMHeadModel")
    edit(
        tmp_path,
        TOKENIZER,
        bos_token="<s>",
        pad_token="<pad>",
        chat_template=[{"name": "default", "template": template}],
    )
    task, message = nf.load(tmp_path).task, f" é <a> {date.today().year} "
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
    assert task.chat_layout.prompt([{"role": "user", "content": message}]) == expected["input_ids"]


def test_an_answer_is_not_cut_at_100_tokens_or_in_silence_and_a_bare_prompt_gets_a_hint(tmp_path, caplog):
    make(tmp_path, "GPT2", "LMHeadModel", n_positions=300, eos_token_id=269)
    edit(tmp_path, TOKENIZER, chat_template="{{ messages[0].content }}")
    pipe = nf.load(tmp_path)
    assert pipe.predict(["a"], chat=True) == pipe.predict(["a"], chat=True, max_new_tokens=299)
    for run in (lambda: pipe.predict(["a"], chat=True), lambda: list(pipe.stream("a", chat=True))):
        caplog.clear()
        run()
        assert "Line 1: The text is unfinished" in caplog.text
    pipe.predict(["a"])
    assert "add --chat" in caplog.text


@pytest.mark.parametrize(("pooling", "features"), [("mean", None), ("cls", 8)])
def test_vectors_equal_sentence_transformers_from_its_own_files_and_from_ours(pooling, features, tmp_path):
    resaved(tmp_path / "bare", "Bert")
    model = SentenceTransformer(str(tmp_path / "bare"), truncate_dim=features)
    model.max_seq_length = 12
    model.save(str(tmp_path / "in"))
    edit(tmp_path / "in", "1_Pooling/config.json", pooling_mode=pooling)
    texts, pipe = ["A b c", "d " * 40], nf.load(tmp_path / "in")
    pipe.to_transformers(tmp_path / "out")
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    program = {}
    readme = (tmp_path / "onnx/README.md").read_text("utf-8").split("```")[1].removeprefix("python")
    exec(readme.replace('Path(".")', f"Path({str(tmp_path / 'onnx')!r})"), program)
    for folder in ("in", "out"):
        expected = SentenceTransformer(str(tmp_path / folder)).encode(texts)
        assert_close(pipe.embed(texts), expected)
        assert_close(np.stack(list(map(program["predict"], texts))), expected)


def test_a_cross_encoder_loads_as_its_head_says(tmp_path):
    resaved(tmp_path / "bare", "Bert", "ForSequenceClassification")
    CrossEncoder(str(tmp_path / "bare")).save(str(tmp_path / "in"))
    [found] = nf.load(tmp_path / "in").predict_details([("a b", "c")])
    expected = CrossEncoder(str(tmp_path / "in")).predict([("a b", "c")], apply_softmax=True)[0]
    assert_close(np.array(list(found["probabilities"].values())), expected)


def test_neighbours_with_one_plain_label_are_one_entity_and_a_handle_is_a_name(tmp_path):
    make(tmp_path, "Bert", "ForTokenClassification", id2label={0: "O", 1: "PER"})
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({**tensors, "classifier.bias": np.float32([0, 99])}, tmp_path / "model.safetensors")
    pipe = nf.load(tmp_path)
    assert [(each["text"], each["type"]) for each in pipe.predict(["Ada Lovelace"])[0]] == [
        ("Ada Lovelace", "PER")
    ]
    heard, logits = [], pipe.engine.logits
    pipe.engine.logits = lambda batch, chosen: (
        heard.append(np.array(batch[0])[chosen]) or logits(batch, chosen)
    )
    pipe.predict(["@a #b"])
    assert pipe.tokenizer.decode(heard[0]) == "@ a # b"


def test_text_that_the_vocabulary_cannot_spell_stops_training_and_is_reported(tmp_path, caplog):
    make(tmp_path / "in", "Bert", "Model")
    rows = [("这家酒店的房间太小了", "bad"), ("服务很好", "good")] * 10
    with pytest.raises(
        nf.InputError, match=r"\d\d% of the letters in the training texts are unknown.*multilingual"
    ):
        nf.train("classify", rows, out=tmp_path / "run", from_=tmp_path / "in")
    nf.load(tmp_path / "in").embed(["a b", rows[0][0]])
    assert "Line 2: The model's vocabulary cannot spell much" in caplog.text


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        ("ModernBert", "Model", {"position_embedding_type": "sans_pos"}),
        ("DistilBert", "Model", {"sinusoidal_pos_embds": True}),
        ("Qwen2", "ForCausalLM", {"use_sliding_window": True, "sliding_window": 2, "layer_types": None}),
        ("Llama", "ForCausalLM", {"original_max_position_embeddings": 8, "rope_parameters": LLAMA3}),
    ],
    ids=str,
)
def test_a_setting_means_what_it_does_in_transformers(family, head, changes, tmp_path):
    make(tmp_path, family, head)
    edit(tmp_path, **changes)
    theirs, batch = getattr(transformers, family + head).from_pretrained(tmp_path), [list(range(5, 30))]
    assert_close(nf.load(tmp_path).model(nf.Run().tokens(batch)).numpy(), outputs(theirs, batch))


def test_a_sliding_window_that_a_layer_uses_is_refused(tmp_path):
    make(tmp_path, "Qwen2", "ForCausalLM", use_sliding_window=True, sliding_window=2, max_window_layers=1)
    with pytest.raises(nf.InputError, match="use_sliding_window"):
        nf.load(tmp_path)


@pytest.mark.parametrize("settings", [{"min_p": 0.1}, {"top_k": -1}, {"typical_p": 0.5}], ids=str)
def test_how_a_checkpoint_samples_does_not_stop_greedy_decoding(settings, tmp_path):
    make(tmp_path, "GPT2", "LMHeadModel")
    expected = nf.load(tmp_path).predict(["a"])
    edit(tmp_path, "generation_config.json", do_sample=True, **settings)
    assert nf.load(tmp_path).predict(["a"], temperature=0) == expected
    if "typical_p" in settings:
        with pytest.raises(nf.InputError, match="typical_p"):
            nf.load(tmp_path).predict(["a"])


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"min_p": 1.0}, {"top_p": 1e-4}], ids=str)
def test_a_filter_without_do_sample_applies_once_the_caller_samples(settings, tmp_path):
    make(tmp_path, "GPT2", "LMHeadModel")
    plain = nf.load(tmp_path)
    edit(tmp_path, "generation_config.json", **settings)
    pipe, greedy = nf.load(tmp_path), plain.predict(["a"])
    assert pipe.predict(["a"]) == pipe.predict(["a"], temperature=1) == greedy
    assert plain.predict(["a"], temperature=1) != greedy


def test_a_tokenizer_class_that_we_do_not_know_is_read_from_its_file(tmp_path):
    resaved(tmp_path, "Bert", markers=True)
    edit(tmp_path, TOKENIZER, tokenizer_class="ElectraTokenizer")
    assert_same_ids(tmp_path)
