"""Whole models through the back end's host code, beside the CPU."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.core.candidates import Candidates
from numbaformer.kernels import get_backend
from tests.ops.test_arithmetic import FORMULAS, compare_with_pytorch
from tests.ops.test_sequence_losses import check_contrastive, check_pointwise, check_positions

CONFIG = nf.Config(
    vocab_size=29,
    width=16,
    heads=2,
    key_heads=1,
    ffn_width=24,
    encoder_layers=1,
    decoder_layers=1,
    dropout=0.2,
    attention_dropout=0.1,
    activation="gelu",
    positions="learned",
    max_length=40,
)
KINDS = ["Seq2Seq", "LanguageModel", "Classifier"]


def build(kind):
    return nf.Classifier(CONFIG, ["a", "b", "c"]) if kind == "Classifier" else getattr(nf, kind)(CONFIG)


def batch(kind, seed):
    rng = np.random.default_rng(seed)
    inputs, targets = ([rng.integers(29, size=n) for n in lengths] for lengths in ([5, 0, 9], [4, 7, 2]))
    return inputs, {"Seq2Seq": targets, "LanguageModel": None, "Classifier": rng.integers(3, size=3)}[kind]


def trainer(kind, device, precision="float32"):
    # A large eps keeps gradients that are zero but for rounding from becoming whole steps.
    optimiser = nf.AdamW(lr=0.01, eps=1e-4)
    return nf.Trainer(build(kind), optimiser, label_smoothing=0.1, device=device, precision=precision, seed=3)


def train(trainer, kind, seeds):
    return [float(trainer.step(*batch(kind, seed))) for seed in seeds]


def watch(driver, monkeypatch, *names):
    """A list that gains `(name, arguments)` with each of these calls of the driver."""
    calls = []

    def spy(name, original):
        def call(*arguments):
            calls.append((name, [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]))
            return original(*arguments)

        return call

    for name in names:
        monkeypatch.setattr(driver, name, spy(name, getattr(driver, name)))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_training_with_dropout_follows_the_cpu(gpu, kind):
    cpu, cuda = trainer(kind, "cpu"), trainer(kind, "cuda")
    np.testing.assert_allclose(train(cuda, kind, range(3)), train(cpu, kind, range(3)), rtol=2e-5)
    for name, values in cpu.model.weights().items():
        np.testing.assert_allclose(cuda.model.weights()[name], values, atol=5e-5, err_msg=name)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 2e-2)])
def test_training_with_a_shared_prefix_follows_the_cpu_without(gpu, precision, tolerance):
    inputs = [[1, 2, 3, 4, *ending] for ending in ([5, 6, 7], [8], [9, 9, 2, 1])]
    targets, config = [[-1] * 4 + ids[4:] for ids in inputs], replace(CONFIG, dropout=0, attention_dropout=0)
    cpu, cuda = (
        nf.Trainer(nf.LanguageModel(config), nf.AdamW(lr=0.01, eps=1e-4), device=device, precision=own)
        for device, own in (("cpu", "float32"), ("cuda", precision))
    )
    cuda.shares_prefix = True
    for _ in range(3):
        assert float(cuda.step(inputs, targets)) == pytest.approx(float(cpu.step(inputs, targets)), tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 2e-2), ("tf32", 2e-3)])
def test_training_on_the_tensor_cores_follows_the_cpu(gpu, precision, tolerance):
    expected = train(trainer("Seq2Seq", "cpu"), "Seq2Seq", [0] * 4)
    assert expected[-1] < 0.9 * expected[0]  # so a stale copy of the weights would show
    np.testing.assert_allclose(
        train(trainer("Seq2Seq", "cuda", precision), "Seq2Seq", [0] * 4), expected, rtol=tolerance
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 1e-2)])
def test_training_on_a_sample_of_the_vocabulary_follows_the_cpu(gpu, precision, tolerance):
    def losses(trainer):
        for seed in (0, 0, 1, 0):
            inputs, targets = batch("Seq2Seq", seed)
            drawn = Candidates.draw(np.ones(29), 18, np.concatenate(targets), np.random.default_rng(seed))
            yield float(trainer.accumulate([(inputs, targets)], drawn))

    expected = [*losses(trainer("Seq2Seq", "cpu"))]
    np.testing.assert_allclose([*losses(trainer("Seq2Seq", "cuda", precision))], expected, rtol=tolerance)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_training_resumes_on_the_other_device(gpu, first, second):
    kind = "LanguageModel"
    unbroken, resumed = trainer(kind, first), trainer(kind, second)
    train(unbroken, kind, [0, 1])
    resumed.load_state(unbroken.state())
    np.testing.assert_allclose(train(resumed, kind, [2, 3]), train(unbroken, kind, [2, 3]), rtol=2e-5)


def test_cached_decoding_with_reordering_follows_the_cpu(gpu):
    def decode(device):
        model, run = build("Seq2Seq").to(device), nf.Decoding(device)
        memory = model.encode(nf.Run(device).tokens([[1, 2, 3], [4] * 7]))
        logits = [model.logits(model.decode(run.tokens([list(range(15)), [2]]), memory)).numpy()]
        for rows in ([1, 0, 0], [2, 1]):
            run.reorder(rows)
            tokens = run.tokens([[5 + i] for i in range(len(rows))])
            logits.append(model.logits(nf.ops.pool(model.decode(tokens, memory), "last")).numpy())
        return np.concatenate(logits)

    np.testing.assert_allclose(decode("cuda"), decode("cpu"), atol=2e-5)


def test_an_lstm_translator_trains_and_decodes_as_on_the_cpu(gpu):
    def results(device):
        model = nf.Seq2Seq(replace(CONFIG, recurrence="lstm", positions="none", ffn_width=16))
        optimiser, run = nf.AdamW(lr=0.01, eps=1e-4), nf.Decoding(device)
        losses = train(nf.Trainer(model, optimiser, device=device), "Seq2Seq", [0])
        memory = model.encode(nf.Run(device).tokens([[1, 2, 3], [4]]))
        model.decode(run.tokens([[1, 2], [3]]), memory)
        run.reorder([1, 0, 0])
        return [*losses, *model.decode(run.tokens([[5], [6], [7]]), memory).numpy().ravel()]

    np.testing.assert_allclose(results("cuda"), results("cpu"), atol=2e-4)


def test_berts_and_llamas_layers_and_the_other_heads_follow_the_cpu(gpu):
    shape = {
        "vocab_size": 19,
        "width": 16,
        "heads": 2,
        "ffn_width": 24,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    bert = nf.Config(**shape, segments=2, embedding_norm=True, pooler="tanh", classifier_dropout=0.2)
    llama = nf.Config(
        **shape, activation="swiglu", rms_norm=True, positions="rotary", key_heads=1, bias=False
    )
    inputs, tags = [nf.Paired([3, 4, 5, 6], 2), [7, 8]], [[0, -1, 1, 1], [-1, 0]]

    def gradients(device):
        classifier = nf.Classifier(bert, ["a", "b"])
        classifier.class_weights = [0.5, 2.0]
        jobs = (classifier, [0, 1]), (nf.Tagger(bert, ["a", "b"]), tags), (nf.MaskedLanguageModel(bert), tags)
        for model, targets in (*jobs, (nf.LanguageModel(llama), None)):
            model.to(device).loss(nf.Training(device), inputs, targets).backward()
            yield from (parameter.gradient().ravel() for parameter in model.parameters().values())

    np.testing.assert_allclose(
        np.concatenate([*gradients("cuda")]), np.concatenate([*gradients("cpu")]), atol=2e-5
    )


def test_the_ops_that_no_built_in_model_uses_follow_the_cpu(gpu):
    square = nf.custom_op(lambda x: x * x, lambda dout, x: 2 * x * dout)
    rows = np.random.default_rng(0).normal(size=(7, 5))

    def both_ways(device):
        run = nf.Training(device)
        x = run.tensor([rows[:3], rows[3:3], rows[3:]])
        wide = nf.ops.concatenate(
            nf.ops.activate(x, "gelu_tanh"), nf.ops.add(square(x), nf.ops.dropout(x, 0.5))
        )
        out = nf.ops.add(nf.ops.pool(wide, "first"), nf.ops.pool(wide, "mean"))
        run.backward(out)
        return np.concatenate([out.numpy().ravel(), x.grad().ravel()])

    np.testing.assert_allclose(both_ways("cuda"), both_ways("cpu"), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_step_uploads_once_and_never_waits_or_allocates(gpu, kind, monkeypatch):
    warm = trainer(kind, "cuda", "bfloat16")
    train(warm, kind, [0, 1])
    calls = watch(gpu, monkeypatch, "allocate", "free", "zero", "upload", "download", "synchronize")
    warm.step(*batch(kind, 2))
    assert [name for name, _ in calls] == ["upload"]


@pytest.mark.parametrize(("kind", "beams"), [("LanguageModel", 1), ("Seq2Seq", 2)])
def test_generation_is_replayed_as_graphs_and_follows_the_cpu(gpu, kind, beams, monkeypatch):
    def generate(device):
        sources = [[7, 8], [9, 1, 2]] if kind == "Seq2Seq" else None
        return nf.generate(build(kind).to(device), [[3, 4, 5], [6]], sources, max_new_tokens=6, beams=beams)

    replays = watch(gpu, monkeypatch, "launch_graph")
    assert generate("cuda") == generate("cpu")
    assert len(replays) >= 4


def test_a_graph_keeps_the_buffers_that_it_writes(gpu):
    backend, run = get_backend("cuda"), nf.Run("cuda")
    x = run.tensor([[[-1.0, 2.0]]])
    with backend.capture() as graph:
        out = nf.ops.add(nf.ops.activate(x, "relu"), x)
    others = [run.tensor([[[7.0, 7.0]]]) for _ in range(3)]
    graph.update(x.data, np.array([[3.0, -4.0]]))
    graph.replay()
    assert out.numpy().tolist() == [[6, -4]]
    assert all((other.numpy() == 7).all() for other in others)


def test_one_steps_launches_replay_on_another_batch_of_its_shape(gpu, monkeypatch):
    """So everything else that changes, dropout included, reaches the kernels through the one upload."""
    model = trainer("Seq2Seq", "cuda", "bfloat16").model
    calls = watch(gpu, monkeypatch, "upload", "launch")

    def take_gradients():
        gradients = np.concatenate(
            [parameter.gradient().ravel() for parameter in model.parameters().values()]
        )
        for parameter in model.parameters().values():
            parameter.zero_gradient()
        return gradients

    def record(step):
        calls.clear()
        model.loss(nf.Training("cuda", "bfloat16", step=step), *batch("Seq2Seq", step)).backward()
        upload, *launches = (arguments for _, arguments in calls)
        return upload, launches, take_gradients()

    record(0)  # which also rounds the weights to bfloat16
    (address, _), launches, captured = record(1)
    (_, contents), _, expected = record(2)
    gpu.upload(address, contents)
    gpu.launch_graph(gpu.load_graph(launches))
    assert not np.array_equal(captured, expected)
    np.testing.assert_array_equal(take_gradients(), expected)


@pytest.mark.parametrize("workload", ["mt-tiny", "finetune", "lm-long"])
def test_full_size_steps_repeat_bit_for_bit_and_follow_the_cpu(real_gpu, workload):
    from bench.workloads import WORKLOADS

    def run(device, precision):
        rng, job = np.random.default_rng(0), WORKLOADS[workload]
        trainer = nf.Trainer(job.model(), nf.AdamW(lr=1e-4), device=device, precision=precision)
        steps = [(float(trainer.step(*job.batch(rng))), trainer.optimiser.gradient_norm) for _ in range(2)]
        return np.array(steps), np.concatenate(
            [values.ravel() for values in trainer.model.weights().values()]
        )

    expected, (steps, weights) = run("cpu", "float32")[0], run("cuda", "bfloat16")
    np.testing.assert_array_equal(run("cuda", "bfloat16")[1], weights)
    np.testing.assert_allclose(steps, expected, rtol=3e-2)
    np.testing.assert_allclose(run("cuda", "float32")[0], expected, rtol=1e-3)


def test_a_model_on_the_wrong_device_is_refused(gpu):
    with pytest.raises(nf.InputError, match=r"is on cpu, the run on cuda: call model.to\('cuda'\)"):
        build("LanguageModel")(nf.Run("cuda").tokens([[1]]))


def test_threads_may_stage_at_once(gpu, monkeypatch):
    backend, upload = get_backend("cuda"), gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda *call: (upload(*call), time.sleep(0.001)))  # others then run

    def round_trip(number):
        staged = backend.stage(np.full(3, number, np.int32))
        time.sleep(number % 3 / 1000)
        return backend.download(staged).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(100))) == [[number] * 3 for number in range(100)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_threads_may_generate_at_once(real_gpu, precision):
    def generate(first):
        return nf.generate(model, [[first, 4]], [[7, first]], max_new_tokens=8, beams=2, precision=precision)

    model, firsts = build("Seq2Seq").to("cuda"), [*range(29)] * 4
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(generate, firsts))
    assert together == list(map(generate, firsts))


def test_another_thread_can_use_the_gpu(gpu):
    backend, values = get_backend("cuda"), np.arange(6.0).reshape(2, 3)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(
            lambda: nf.ops.activate(nf.Run("cuda").tensor([values - 2]), "relu").data
        ).result()
    np.testing.assert_array_equal(backend.download(result), np.maximum(values - 2, 0))


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_follows_pytorch(name, gpu):
    compare_with_pytorch(name, "cuda")


def test_the_losses_of_whole_sequences_follow_their_references(gpu):
    for name in ("binary_cross_entropy", "soft_cross_entropy", "squared_error"):
        check_pointwise(name, 5, 9, 30.0, "cuda")
    check_contrastive(5, 7, 12, "cuda")
    check_positions([5, 1, 9], 2, 3.0, 0.5, "cuda")


def test_training_on_rows_of_floats_follows_the_cpu(gpu):
    config = nf.Config(input_width=3, width=16, heads=2, ffn_width=24, encoder_layers=1, positions="learned")
    inputs = np.split(np.random.default_rng(0).normal(size=(7, 3)), [5])
    cpu, cuda = (nf.Scorer(config).to(device) for device in ("cpu", "cuda"))
    for model in (cpu, cuda):
        model.loss(nf.Training(model.device), inputs, [0.5, -1.0]).backward()
    for name, parameter in cpu.parameters().items():
        np.testing.assert_allclose(cuda.parameters()[name].gradient(), parameter.gradient(), atol=1e-4)
