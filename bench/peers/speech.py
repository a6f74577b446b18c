"""The peers of `bench.races.speech`. Each is a function from paths to texts, greedy and in English."""

import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Transcribe = Callable[[list[Path]], list[str]]

_GREEDY = {"language": "en", "beam_size": 1, "temperature": 0.0, "without_timestamps": True}
_GREEDY |= {"condition_on_previous_text": False}  # as ours, and faster
_MAGIC, _Q8_0_FILE = 0x67676D6C, 2007  # in the header of whisper.cpp's files
_OPENAIS_NAMES = {
    "layers": "blocks",
    "encoder.layer_norm": "encoder.ln_post",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "layer_norm": "ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def convert_for_faster_whisper(name: str, folder: Path) -> Path:
    from ctranslate2.converters import TransformersConverter

    if not folder.exists():
        TransformersConverter(name, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(folder)
    return folder


def faster_whisper(folder: Path, precision: str, threads: int, setting: str) -> Transcribe:
    """It can give all the threads to one window, batch a file's windows, or take a file on each thread."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    workers = threads if setting == "a file a thread" else 1
    model: Any = WhisperModel(
        str(folder), "cpu", compute_type=precision, cpu_threads=threads // workers, num_workers=workers
    )
    if setting == "batched":
        model = BatchedInferencePipeline(model)

    def one(path: Path) -> str:
        segments, _ = model.transcribe(str(path), **_GREEDY)
        return "".join(segment.text for segment in segments)

    pool = ThreadPoolExecutor(workers)
    return lambda paths: list(pool.map(one, paths))


def convert_for_whisper_cpp(name: str, path: Path) -> Path:
    """Its own format, with the matrices in Q8_0."""
    import transformers
    from gguf import GGMLQuantizationType as Kind
    from gguf import quantize
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    def integers(*values: int) -> bytes:
        return struct.pack(f"<{len(values)}i", *values)

    if path.exists():
        return path
    model = transformers.WhisperModel.from_pretrained(name)
    config, filters = model.config, transformers.WhisperFeatureExtractor.from_pretrained(name).mel_filters.T
    shape = config.d_model, config.encoder_attention_heads, config.encoder_layers
    sizes = config.vocab_size, config.max_source_positions, *shape, config.max_target_positions, *shape
    parts = [integers(_MAGIC, *sizes, config.num_mel_bins, _Q8_0_FILE)]
    parts += [integers(*filters.shape), filters.astype("<f4").tobytes(), integers(config.eos_token_id)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    for token in tokenizer.convert_ids_to_tokens(list(range(config.eos_token_id))):
        parts += [integers(len(token)), bytes(byte_of[character] for character in token)]

    for own, tensor in model.state_dict().items():
        values, kind = tensor.numpy(), Kind.F32
        if values.ndim > 1 and "positions" not in own:
            kind = Kind.Q8_0 if values.ndim == 2 else Kind.F16
        elif "conv" in own:
            values = values[:, None]
        for old, new in _OPENAIS_NAMES.items():
            own = own.replace(old, new)
        parts += [integers(values.ndim, len(own), kind, *values.shape[::-1]), own.encode()]
        parts.append(quantize(values, kind).tobytes())
    path.write_bytes(b"".join(parts))
    return path


def whisper_cpp(path: Path, threads: int) -> Transcribe:
    """Its Python binding reads only WAV files by itself, so it is given our samples."""
    from pywhispercpp.model import Model

    from numbaformer.data.sound import Recording

    greedy = {"language": "en", "temperature_inc": 0.0, "n_max_text_ctx": 0, "print_progress": False}
    model = Model(
        str(path),
        redirect_whispercpp_logs_to=None,
        context_params={"flash_attn": True},
        n_threads=threads,
        **greedy,
    )

    def one(path: Path) -> str:
        segments = model.transcribe(Recording(str(path), "").whole(3600))
        return " ".join(segment.text for segment in segments)

    return lambda paths: list(map(one, paths))
