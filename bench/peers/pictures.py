"""The peers of `bench.races.pictures`: transformers, and ONNX Runtime on PyTorch's export.

As a command it fine-tunes: `python -m bench.peers.pictures TRAIN VALID OUT THREADS`. It imports none of
numbaformer.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

MODEL = "facebook/dinov2-small"
_EPOCHS, _BATCH = 3, 8


def convert(folder: Path) -> None:
    """With ONNX Runtime's own fusions, and its dynamic quantisation of the matrix products."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    class ClassToken(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager")

        def forward(self, pixel_values: Any) -> Any:
            return self.model(pixel_values).pooler_output

    graph, example = folder / "float32.onnx", (torch.zeros(2, 3, 224, 224),)
    names = {"input_names": ["pixel_values"], "dynamic_axes": {"pixel_values": {0: "batch"}}}
    torch.onnx.export(ClassToken().eval(), example, graph, dynamo=False, **names)
    optimize_model(str(graph), "vit", 6, 384, opt_level=0).save_model_to_file(str(graph))
    options = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(graph, folder / "int8.onnx", op_types_to_quantize=["MatMul"], **options)


def open_transformers(threads: int) -> Callable[[list[Path]], Any]:
    torch.set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(MODEL)
    return _from_files(torch.inference_mode()(lambda x: model(torch.from_numpy(x)).pooler_output.numpy()))


def open_onnx_runtime(graph: Path, threads: int) -> Callable[[list[Path]], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums overflow on AVX2
    session = onnxruntime.InferenceSession(graph, options)
    return _from_files(lambda x: session.run(None, {"pixel_values": x})[0])


def _from_files(run: Callable[[Any], Any]) -> Callable[[list[Path]], Any]:
    """In batches of whichever size is the faster here."""
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)

    def seconds_each(size: int) -> float:
        start = time.perf_counter()
        for _ in range(_BATCH // size):
            run(np.zeros((size, 3, 224, 224), np.float32))
        return time.perf_counter() - start

    run(np.zeros((1, 3, 224, 224), np.float32))
    size = min((1, _BATCH), key=seconds_each)

    def embed(paths: list[Path]) -> Any:
        batches = (paths[first : first + size] for first in range(0, len(paths), size))
        return np.vstack([run(_pixel_values(processor, batch).numpy()) for batch in batches])

    return embed


def _pixel_values(processor: Any, paths: list[Path]) -> Any:
    return processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]


def fine_tune(train: Path, valid: Path, out: Path, threads: int) -> dict[str, float]:
    """A plain loop, with no validation. The new head has a higher rate, since the run is short."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    labels = sorted(each.name for each in train.iterdir())
    read = partial(_pixel_values, transformers.AutoImageProcessor.from_pretrained(MODEL))
    model = transformers.AutoModelForImageClassification.from_pretrained(MODEL, num_labels=len(labels))

    def examples(folder: Path) -> tuple[Any, Any]:
        paths = sorted(folder.glob("*/*"))
        return read(paths), torch.tensor([labels.index(path.parent.name) for path in paths])

    pictures, targets = examples(train)
    steps = _EPOCHS * -(-len(pictures) // _BATCH)
    groups = [{"params": model.dinov2.parameters()}, {"params": model.classifier.parameters(), "lr": 1e-3}]
    optimiser = torch.optim.AdamW(groups, lr=1e-5, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
    model.train()
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(pictures)).split(_BATCH):
            model(pictures[rows], labels=targets[rows]).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
    model.eval().save_pretrained(out)
    saved_at = time.time()

    pictures, targets = examples(valid)
    with torch.inference_mode():
        found = torch.cat([model(batch).logits.argmax(1) for batch in pictures.split(_BATCH)])
    return {"saved_at": saved_at, "accuracy": round(100 * float((found == targets).float().mean()), 1)}


if __name__ == "__main__":
    print(json.dumps(fine_tune(*map(Path, sys.argv[1:4]), int(sys.argv[4]))))
