"""The graph of a model of pictures. It takes `pixel_values`, as Hugging Face's processors give them."""

from collections.abc import Iterator

import numpy as np

from numbaformer.core.module import Module
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.data.patches import CHANNELS, Patching
from numbaformer.export.padding import Padding
from numbaformer.export.runner import Session
from numbaformer.export.tracing import Source, Traced, Tracing, call, trace_pass
from numbaformer.export.verification import Comparison
from numbaformer.ops.pool import Pooling


def trace(source: Source, patching: Patching, pooling: Pooling | None) -> Traced:
    run = Tracing(source)
    return trace_pass(run, source.model, _given_pictures(run, patching), pooling)


def compare(model: Module, session: Session, patching: Patching) -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    for batch in (1, 3):
        pixels = random.standard_normal((batch, CHANNELS, patching.height, patching.width), np.float32)
        rows = [patching.cut(each.transpose(1, 2, 0)) for each in pixels]
        expected = call(model, Run(model.device).inputs(rows)).numpy()
        found, *_ = session.run({"pixel_values": pixels})
        yield Comparison(pixels.shape, found.reshape(-1, found.shape[-1]), expected)


def _given_pictures(run: Tracing, patching: Patching) -> Tensor:
    """`Patching.cut`, for a batch."""
    graph, (height, width, size), (down, across) = run.graph, patching, patching.grid
    node = graph.node
    pixels = graph.input("pixel_values", np.float32, ("batch_size", CHANNELS, height, width))
    graph.reads_floats = True
    if (down * size, across * size) != (height, width):
        pixels = node("Slice", pixels, [0, 0], [down * size, across * size], [2, 3])
    squares = node("Reshape", pixels, [0, CHANNELS, down, size, across, size])
    patches = node("Transpose", squares, perm=[0, 2, 4, 3, 5, 1])
    patches = node("Reshape", patches, [0, down * across, patching.features])
    rows = node("Pad", patches, [0, 1, 0, 0, 0, 0])
    mask = node("Expand", 1, node("Shape", rows, end=2))
    return run.given_features(rows, Padding(graph, mask), patching.features)
