"""Translates or continues lines with `generate.onnx`. It needs only `pip install onnxruntime tokenizers`.

Usage: python examples/onnx_only.py EXPORT < LINES
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer


def main(folder: Path) -> None:
    tokenizer, session = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        InferenceSession(folder / "generate.onnx"),
    )
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on
    while texts := [line.strip() for line in islice(sys.stdin, 32)]:
        rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        lengths = np.array([len(row) for row in rows])
        mask = (np.arange(lengths.max(), 0, -1) <= lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(rows)
        (sequences,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        for sequence in sequences.tolist():
            print(tokenizer.decode(sequence))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
