"""`numbaformer demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from numbaformer.cli.options import option
from numbaformer.errors import Error, InputError
from numbaformer.text.demo_sentences import HELD_OUT, sentence_pairs


def demo(
    out: Annotated[
        Path | None,
        option("DIR", "Keep the data, the model and its export in this folder. [default: keep nothing]"),
    ] = None,
) -> None:
    """Train a small English-Chinese translator on synthetic data, export it, and run both."""
    if out is not None:
        _demonstrate(out)
        print(f"\nThe data, the model and its export are in {out}. Try the model:\n")
        print(f"    numbaformer predict {out / 'model'}")
        print(f'    numbaformer plot attention {out / "model"} "{HELD_OUT[0]}" --out attention.png')
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            _demonstrate(Path(folder))
    print("\nThat model knows only its small grammar. To train on real files, with one sentence a line:\n")
    print("    numbaformer train translate train.en train.zh --out my-model --epochs 10")


def _demonstrate(folder: Path) -> None:
    from numbaformer import pipeline
    from numbaformer.export import to_onnx
    from numbaformer.text.tokenizer import Tokenizer

    data, model, exported = folder / "pairs.tsv", folder / "model", folder / "onnx"
    vocabulary = folder / "vocabulary.json"
    if found := [path.name for path in (model, exported, data, vocabulary) if path.exists()]:
        raise InputError(f"{folder} already holds {' and '.join(found)}: choose another folder")
    pairs, (question, answer) = sentence_pairs(), HELD_OUT
    folder.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(f"{english}\t{chinese}\n" for english, chinese in pairs), encoding="utf-8")
    # English words, and Chinese characters: tokens never merge across a punctuation mark. Left alone, so
    # small a grammar would make one token of half a sentence.
    texts = [text for english, chinese in pairs for text in (english, "。".join(chinese))]
    Tokenizer.learn(texts, vocab_size=1000).save(vocabulary)
    print(f"1. Training on {len(pairs):,} synthetic English-Chinese pairs from a small grammar.")
    print(f'   "{question}" is not among them. The first run also compiles the kernels.', flush=True)
    options: dict[str, Any] = {"epochs": 5, "lr": 3e-3, "hold": 0.0, "weight_decay": 0.01}
    native = pipeline.train("translate", data, out=model, tokenizer=vocabulary, width=64, layers=2, **options)
    print("2. Exporting to ONNX, and checking the graphs in ONNX Runtime.", flush=True)
    to_onnx(native, exported)
    print("3. Translating the sentence that the model never saw.\n")
    for name, pipe in (("Numba kernels", native), ("ONNX Runtime", pipeline.load(exported))):
        [translation] = pipe.predict([question])
        print(f"   {name:<14} {question}  ->  {translation}")
        if translation != answer:
            raise Error(f"the translation should be {answer} Run `numbaformer check` to test the kernels")
