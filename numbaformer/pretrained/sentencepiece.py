"""Marian's two SentencePiece models, which cut each language's text into the tokens of one `vocab.json`."""

import base64
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import write_json, write_whole
from numbaformer.pretrained.folders import readable
from numbaformer.text.tokenizer import NEVER, Tokenizer, normalizers

SOURCE, TARGET = "source.spm", "target.spm"


def read_model(path: Path, ids: dict[str, int]) -> tuple[list[list[Any]], dict[str, Any] | None]:
    """A Unigram vocabulary with these ids, and its normalizer. The other language's tokens score `NEVER`."""
    kind, path = _model_class(), readable(path)
    try:
        model = kind.FromString(path.read_bytes())
    except Exception as error:  # protobuf's error has no narrower base
        raise InputError(f"{path.name} is not a SentencePiece model: {error}") from None
    rules, trainer = model.normalizer_spec, model.trainer_spec
    if trainer.model_type != trainer.UNIGRAM or trainer.byte_fallback or not rules.add_dummy_prefix:
        raise InputError(f"{path.name} is not supported, only a unigram model with SentencePiece's defaults")
    if sorted(ids.values()) != list(range(len(ids))):
        raise InputError("vocab.json must number its tokens from 0, with no gaps")
    scores = {
        each.piece: each.score for each in model.pieces if each.type in (each.NORMAL, each.USER_DEFINED)
    }
    pieces = [[piece, scores.get(piece, NEVER)] for piece in sorted(ids, key=ids.__getitem__)]
    table = base64.b64encode(rules.precompiled_charsmap).decode()
    return pieces, {"type": "Precompiled", "precompiled_charsmap": table} if table else None


def write_models(folder: Path, source: Tokenizer, target: Tokenizer) -> None:
    """The files that transformers' `MarianTokenizer` reads."""
    for name, tokenizer in ((SOURCE, source), (TARGET, target)):
        model, pieces = _model_class()(), tokenizer.specification["model"]["vocab"]
        model.pieces.add(piece="<unk>", type=model.SentencePiece.UNKNOWN)
        for piece, score in pieces:
            if score > NEVER:
                model.pieces.add(piece=piece, score=score)
        for step in normalizers(tokenizer.specification):
            if step["type"] == "Precompiled":
                model.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
        write_whole(folder / name, model.SerializeToString())
    write_json(folder / "vocab.json", {piece: index for index, (piece, _) in enumerate(pieces)})


def _model_class() -> Any:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError:
        raise InputError('its vocabulary needs sentencepiece: pip install "numbaformer[marian]"') from None
    return ModelProto
