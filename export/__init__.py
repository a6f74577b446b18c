"""Turns models into ONNX graphs, and runs those graphs."""

from numbaformer.export.exporter import Export, to_onnx
from numbaformer.export.graph import ExportError, Graph

__all__ = ["Export", "ExportError", "Graph", "to_onnx"]
