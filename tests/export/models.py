"""Small models whose every weight matters, and ONNX Runtime as an outside user calls it."""

import numpy as np
import onnxruntime

import numbaformer as nf


def small(**changes):
    sizes = {"vocab_size": 23, "width": 16, "heads": 2, "ffn_width": 24, "max_length": 300}
    return nf.Config(**{**sizes, "encoder_layers": 2, "decoder_layers": 2, **changes})


def shaken(model):
    """Biases start at 0 and norms at 1, where a graph that left them out would pass."""
    random = np.random.default_rng(0)
    for parameter in model.parameters().values():
        parameter.assign(parameter.numpy() + random.normal(0, 0.2, parameter.shape))
    return model


class Graph:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = self.session = onnxruntime.InferenceSession(path, options)
        self.inputs = {value.name: value.shape for value in session.get_inputs()}
        self.outputs = {value.name: value.shape for value in session.get_outputs()}

    def __call__(self, **feeds):
        arrays = {name: np.asarray(values) for name, values in feeds.items()}
        return dict(zip(self.outputs, self.session.run(None, arrays), strict=True))

    def past(self, batch, length=0):
        shapes = {name: shape for name, shape in self.inputs.items() if name.startswith("past")}
        return {name: np.ones((batch, s[1], length, s[3]), np.float32) for name, s in shapes.items()}


def carried(outputs):
    return {name.replace("present", "past_key_values"): outputs[name] for name in outputs if name != "logits"}


def unpadded(ids, mask):
    return [row[real == 1] for row, real in zip(np.asarray(ids), np.asarray(mask), strict=True)]


def assert_close(found, native):
    expected = native.numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max(initial=1))
