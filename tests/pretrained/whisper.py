"""A tiny random Whisper that transformers wrote, and sounds to try on it."""

import json

import av
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import numbaformer as nf
from numbaformer.data.spectrogram import log_mel, mel_power

RATE, SECONDS, BANDS = 16_000, 2, 16
WORDS = {"lo": 150, "mid": 700, "hi": 2200}  # with their pitches
SPECIAL = (
    "endoftext startoftranscript en zh de translate transcribe startoflm startofprev nospeech notimestamps"
)
IDS = {f"<|{name}|>": 257 + i for i, name in enumerate(SPECIAL.split())}
END, START, NO_TIMESTAMPS = IDS["<|endoftext|>"], IDS["<|startoftranscript|>"], IDS["<|notimestamps|>"]


def make_whisper(folder, seconds=SECONDS, **changes):
    """The torch model, after saving it with its vocabulary and its preprocessor."""
    torch.manual_seed(0)
    stamps = [f"<|{i / 50:.2f}|>" for i in range(50 * seconds + 1)]
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 40}
    ids = {"decoder_start_token_id": START, **{f"{name}_token_id": END for name in ("bos", "eos", "pad")}}
    shape = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    shape |= {"d_model": 24, "num_mel_bins": BANDS, "max_source_positions": 50 * seconds}
    shape |= {"max_target_positions": 40, "vocab_size": NO_TIMESTAMPS + 1 + len(stamps)}
    config = transformers.WhisperConfig(**shape | changes, **ids, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.3 if "decoder" in name else 0.15
            parameter += spread * torch.randn_like(parameter) * ("encoder.embed_positions" not in name)
        model.model.decoder.layer_norm.weight.normal_()  # or a text would only repeat one token
        model.model.decoder.embed_positions.weight.normal_()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=config.max_target_positions,
        is_multilingual=True,
        lang_to_id={name: IDS[name] for name in ("<|en|>", "<|zh|>", "<|de|>")},
        task_to_id={name: IDS[f"<|{name}|>"] for name in ("transcribe", "translate")},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(94, 220), *range(221, 256), *range(START, config.vocab_size)],  # not ASCII
        begin_suppress_tokens=[220, END],
    )
    model.save_pretrained(folder)
    model.model.encoder.embed_positions.requires_grad_(False)
    transformers.WhisperFeatureExtractor(BANDS, chunk_length=seconds).save_pretrained(folder)
    tokens = [*sorted(ByteLevel.alphabet()), "Ġa", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    added = IDS | {stamp: NO_TIMESTAMPS + 1 + i for i, stamp in enumerate(stamps)}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    settings = {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": list(IDS)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def syllables(seconds, pitch=200, rate=RATE, seed=0):
    """A tone with overtones that swells and fades four times a second, as speech does, over a faint hiss."""
    times = np.arange(round(seconds * rate)) / rate
    tone = sum(np.sin(2 * np.pi * pitch * k * times) / k for k in (1, 2, 3))
    hiss = 1e-4 * np.random.default_rng(seed).standard_normal(len(times))
    return (0.3 * tone * np.sin(4 * np.pi * times) ** 4 + hiss).astype(np.float32)


def write_sound(path, samples, rate=RATE, codec=None, video=False):
    """`samples` is one channel or `[2, samples]`. The extension chooses the format."""
    channels = np.atleast_2d(samples).astype(np.float32)
    layout = "mono" if len(channels) == 1 else "stereo"
    with av.open(str(path), "w") as container:
        pictures = container.add_stream("mpeg4", 1, width=16, height=16) if video else None
        stream = container.add_stream(codec or container.default_audio_codec, rate, layout=layout)
        if pictures:
            container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode(None)])
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_clips(folder, each, seed=0):
    """Tones with their names, and a `metadata.csv`."""
    folder.mkdir(exist_ok=True)
    random, rows = np.random.default_rng(seed), ["file_name,transcription"]
    for word, pitch in WORDS.items():
        for i in range(each):
            samples = syllables(0.5, pitch * random.uniform(0.95, 1.05), seed=i)
            delayed = np.pad(samples, (random.integers(RATE // 4), 0))
            rows.append(f"{write_sound(folder / f'{word}{i}.wav', delayed).name},{word}")
    (folder / "metadata.csv").write_text("\n".join(rows) + "\n")
    return folder


def features(folder, samples):
    """transformers' own, `[1, bands, frames]`."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def our_logits(pipe, samples, target):
    task, run = pipe.task, nf.Run()
    spectrogram = log_mel(mel_power(samples, task.bands, task.frames), task.frames)
    return pipe.model(run.inputs([spectrogram]), run.tokens([target])).numpy()


def their_logits(folder, model, samples, target):
    return model(input_features=features(folder, samples), decoder_input_ids=torch.tensor([target])).logits[0]


def their_text(folder, model, samples, **options):
    tokens = model.generate(features(folder, samples), **options)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
