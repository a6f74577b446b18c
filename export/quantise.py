"""int8 graphs, through ONNX Runtime's dynamic quantiser."""

import logging
from pathlib import Path

import onnx

from numbaformer.export.graph import ExportError

_TABLE = "model.embedding.table"


def quantise(path: Path) -> None:
    """Replace a graph with one whose matrices are int8, with a scale for each output.

    A vocabulary projection that is tied to the embeddings stays float32, and so does their table. The
    quantiser gives activations one scale a tensor, which a language model's last outliers would ruin.
    """
    from onnxruntime.quantization import QuantType, quantize_dynamic

    if path.with_name(f"{path.name}_data").exists():
        raise ExportError("a model of over 2 GB cannot be exported in int8")
    model = onnx.load(path)
    nodes = [
        *model.graph.node,
        *(node for outer in model.graph.node for each in outer.attribute for node in each.g.node),
    ]
    tied = any(node.op_type == "Transpose" and node.input[0] == _TABLE for node in nodes)
    kept = [node.name for node in nodes if node.op_type == "Gather" and (tied or node.input[0] != _TABLE)]
    logging.disable(logging.WARNING)  # it advises a pre-processing that these graphs do not need
    try:
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul", "Gather"],
            nodes_to_exclude=kept,
            per_channel=True,
            weight_type=QuantType.QInt8,
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    except Exception as error:  # its errors have no common base of their own
        raise ExportError(f"ONNX Runtime cannot quantise {path.name}: {error}") from None
    finally:
        logging.disable(logging.NOTSET)
