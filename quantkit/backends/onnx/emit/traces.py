"""Drops the Python stack traces that exporters attach to nodes. They name the folders and files of the model's code."""

import re

import onnx_ir as ir

_TRACE_KEY = "pkg.torch.onnx.stack_trace"
_TRACE_LINE = re.compile(r'\.py(\(\d+\): |", line \d+)')  # as TorchScript and as Python write one


def drop_stack_traces(model: ir.Model) -> None:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            node.metadata_props.pop(_TRACE_KEY, None)
            if _TRACE_LINE.search(node.doc_string or ""):
                node.doc_string = None
