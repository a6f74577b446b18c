"""Train and run Transformers on Numba kernels, and ship them as ONNX."""
