"""The sides of `bench.races.inference`. Each opens as a function from a list of texts to their results."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbaformer as nf
from numbaformer.text.tokenizer import Tokenizer

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
PYTORCHS_EXPORT = "Xenova/all-MiniLM-L6-v2"
os.environ |= {"CI": "true", "NNCF_CI": "1"}  # or OpenVINO and NNCF would send usage statistics
NEW_TOKENS, BEAMS, PEER_BATCH = 128, 5, 32


class Side(NamedTuple):
    name: str
    precision: str
    open: Callable[..., Callable[[list[str]], Any]]
    arguments: tuple[Any, ...]


def prepare(job: str, translator: Path, scratch: Path, threads: int, texts: list[str]) -> list[Side]:
    """Export and convert what the job's sides need."""
    model, folder = {"embed": MINILM, "generate": GPT2}.get(job, translator), scratch / job
    found = [Side("numbaformer", each, ours, (job, model, each, threads)) for each in ("float32", "int8")]
    pipe, precisions = nf.load(model), ("float32", "int8")
    if job == "translate":
        _convert(pipe, folder)
        return found + [
            Side(
                f"CTranslate2, batches of {size}",
                each,
                translating,
                (folder, translator, each, threads, size),
            )
            for size in (16, 64)
            for each in precisions
        ]
    for opset, precision in ((18, "float32"), (23, "float32"), (18, "int8")):
        out = nf.export.to_onnx(pipe, folder / f"{opset}-{precision}", opset, int8=precision == "int8").folder
        opening = (
            (sorted_batches, (out / "model.onnx", out, threads))
            if job == "embed"
            else (ours, (job, out, "float32", threads))
        )
        found.append(Side(f"our export, opset {opset}", precision, *opening))
    if job == "embed":
        for (name, precision), graph in _pytorchs_graphs(folder).items():
            found.append(Side(name, precision, sorted_batches, (graph, out, threads)))
        for precision, model in _openvinos_models(folder, out, texts).items():
            found += [
                Side(f"OpenVINO, {hint.lower()}", precision, openvino_batches, (model, out, threads, hint))
                for hint in ("LATENCY", "THROUGHPUT")
            ]
    else:
        from ctranslate2.converters import TransformersConverter

        found += [
            Side("numbaformer, no speculation", each, without_speculation, (each, threads))
            for each in precisions
        ]
        TransformersConverter(GPT2).convert(str(folder / "peer"))
        found += [
            Side("CTranslate2", each, generator, (folder / "peer", out, each, threads)) for each in precisions
        ]
    return found


def ours(job: str, model: Any, precision: str, threads: int) -> Any:
    pipe = nf.load(model, precision=precision, threads=threads)
    options = (
        {"beams": BEAMS}
        if job == "translate"
        else dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS)
    )
    return pipe.embed if job == "embed" else partial(pipe.predict, **options)


def without_speculation(precision: str, threads: int) -> Any:
    return partial(ours("generate", GPT2, precision, threads), speculate=False)


def _batches(tokenizer: Tokenizer, texts: list[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The rows and the inputs of each batch of similar lengths."""
    encoded = tokenizer.encode_batch(texts)
    order = np.argsort([len(ids) for ids in encoded], kind="stable")
    for rows in np.split(order, range(PEER_BATCH, len(order), PEER_BATCH)):
        lengths = np.array([len(encoded[i]) for i in rows])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate([encoded[i] for i in rows])
        yield rows, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def _pooled(hidden: Any, inputs: dict[str, Any]) -> Any:
    sums = (inputs["attention_mask"][:, None].astype(np.float32) @ hidden)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def sorted_batches(graph: Path, vocabulary: Path, threads: int) -> Any:
    import onnxruntime

    options, tokenizer = onnxruntime.SessionOptions(), Tokenizer.load(vocabulary)
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options)

    def embed(texts: list[str]) -> Any:
        vectors = np.empty((len(texts), 384), np.float32)
        for rows, inputs in _batches(tokenizer, texts):
            vectors[rows] = _pooled(session.run(None, inputs)[0], inputs)
        return vectors

    return embed


def openvino_batches(model: Path, vocabulary: Path, threads: int, hint: str) -> Any:
    """For throughput it takes a batch on each thread."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": hint}
    settings |= {"NUM_STREAMS": threads} if hint == "THROUGHPUT" else {}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(model, "CPU", settings))
    tokenizer = Tokenizer.load(vocabulary)

    def embed(texts: list[str]) -> Any:
        vectors = np.empty((len(texts), 384), np.float32)

        def keep(request: Any, batch: Any) -> None:
            vectors[batch[0]] = _pooled(request.get_output_tensor(0).data, batch[1])

        queue.set_callback(keep)
        for batch in _batches(tokenizer, texts):
            queue.start_async(batch[1], batch)
        queue.wait_all()
        return vectors

    return embed


def generator(model: Path, vocabulary: Path, precision: str, threads: int) -> Any:
    import ctranslate2

    tokenizer, peer = (
        Tokenizer.load(vocabulary),
        ctranslate2.Generator(str(model), compute_type=precision, intra_threads=threads),
    )
    lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "include_prompt_in_result": False}

    def generate(texts: list[str]) -> list[str]:
        prompts = [[tokenizer._library.id_to_token(i) for i in ids] for ids in tokenizer.encode_batch(texts)]
        return [tokenizer.decode(each.sequences_ids[0]) for each in peer.generate_batch(prompts, **lengths)]

    return generate


def translating(model: Path, vocabulary: Path, precision: str, threads: int, size: int) -> Any:
    """It is faster with a batch on each thread than with all the threads on one."""
    import ctranslate2

    tokenizer = Tokenizer.load(vocabulary)
    peer = ctranslate2.Translator(str(model), compute_type=precision, inter_threads=threads, intra_threads=1)

    def translate(texts: list[str]) -> list[str]:
        sources = [list(map(str, ids)) for ids in tokenizer.encode_batch(texts)]
        found = peer.translate_batch(sources, beam_size=BEAMS, max_batch_size=size)
        return [tokenizer.decode(map(int, each.hypotheses[0])) for each in found]

    return translate


def _pytorchs_graphs(folder: Path) -> dict[tuple[str, str], Path]:
    """The published export, as it is and with ONNX Runtime's own fusions for BERT."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    plain, fused = Path(hf_hub_download(PYTORCHS_EXPORT, "onnx/model.onnx")), folder / "fused.onnx"
    optimize_model(str(plain), "bert", 12, 384).save_model_to_file(str(fused))
    graphs = {}
    for name, graph in (("ONNX Runtime, PyTorch's export", plain), ("ONNX Runtime, the same, fused", fused)):
        graphs[name, "float32"], graphs[name, "int8"] = graph, folder / f"{graph.stem}-int8.onnx"
        quantize_dynamic(
            graph.resolve(), graphs[name, "int8"], per_channel=True, extra_options={"DefaultTensorType": 1}
        )
    return graphs


def _openvinos_models(folder: Path, vocabulary: Path, texts: list[str]) -> dict[str, Path]:
    """The published export, and its int8 model by NNCF, calibrated on the very texts that are timed."""
    import nncf
    import openvino
    from huggingface_hub import hf_hub_download

    exact = openvino.convert_model(hf_hub_download(PYTORCHS_EXPORT, "onnx/model.onnx"))
    examples = nncf.Dataset([inputs for _, inputs in _batches(Tokenizer.load(vocabulary), texts[:300])])
    models = {"float32": exact, "int8": nncf.quantize(exact, examples, model_type=nncf.ModelType.TRANSFORMER)}
    for precision, model in models.items():
        openvino.save_model(model, folder / f"{precision}.xml", compress_to_fp16=False)
    return {precision: folder / f"{precision}.xml" for precision in models}


def _convert(pipe: Any, folder: Path) -> None:
    """Our translator's weights in CTranslate2's format. Its tokens are our ids, spelled as numbers."""
    from ctranslate2.specs import TransformerSpec

    model, config = pipe.model, pipe.model.config
    spec = TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers), config.heads, pre_norm=config.norm == "pre"
    )

    def fill(target: Any, layer: Any, names: tuple[str, str] = ("weight", "bias")) -> None:
        for name, parameter in zip(names, (layer.weight, layer.bias), strict=True):
            setattr(target, name, parameter.numpy())

    fill_norm, table = partial(fill, names=("gamma", "beta")), model.embedding.table.numpy()
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = (
        table
    )
    for theirs, stack in ((spec.encoder, model.encoder), (spec.decoder, model.decoder)):
        theirs.position_encodings.encodings = model.embedding.positions.numpy()
        fill_norm(theirs.layer_norm, stack.norm)
        for layer, block in zip(theirs.layer, stack.blocks, strict=True):
            own, network = block.attention, block.feed_forward
            parts = [(layer.self_attention, block.attention_norm, [own.query_key_value, own.output])]
            if block.cross:
                cross = block.cross_attention
                parts.append(
                    (layer.attention, block.cross_norm, [cross.query, cross.key_value, cross.output])
                )
            for attention, norm, linears in parts:
                fill_norm(attention.layer_norm, norm)
                for target, linear in zip(attention.linear, linears, strict=True):
                    fill(target, linear)
            fill_norm(layer.ffn.layer_norm, block.feed_forward_norm)
            fill(layer.ffn.linear_0, network.expand)
            fill(layer.ffn.linear_1, network.contract)
    tokens, start, end = (
        list(map(str, range(config.vocab_size))),
        str(pipe.tokenizer.start_id),
        str(pipe.tokenizer.end_id),
    )
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token, spec.config.decoder_start_token, spec.config.eos_token, spec.config.unk_token = (
        start,
        start,
        end,
        "0",
    )
    spec.config.layer_norm_epsilon = config.norm_eps
    spec.validate()
    spec.optimize()
    folder.mkdir()
    spec.save(str(folder))
