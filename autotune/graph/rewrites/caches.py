"""This rewrite finds a decoder's caches: outputs that are an input with something appended."""

import onnx_ir as ir

from autotune.extent import is_symbolic
from autotune.graph.node import Node, producer, rewrite, tensor_of


def recognise_caches(graph: ir.Graph) -> None:
    """All of them must grow by one length, since they share the symbols that place them."""
    lengths = None
    for output in graph.outputs:
        value: ir.Value | None = output
        while identity := producer(value, "Identity"):  # An If leaves one after its branch.
            value = identity.inputs[0]
        if (concat := producer(value, "Concat")) is None or len(concat.inputs) != 2:
            continue
        past, present = concat.inputs[0], tensor_of(output)
        if past is None or present is None or "fault" in concat.meta:
            continue
        axis = (node := Node(concat)).axis(node.attribute("axis"))
        own = node.tensor(0).shape[axis], present.shape[axis]
        is_alone = len(past.uses()) == 1 and list(graph.outputs).count(output) == 1
        is_past = past.is_graph_input() and not past.is_graph_output() and is_symbolic(own[0])
        if is_alone and is_past and own == (lengths or own) and node.tensor(1).size:
            lengths, output.meta["is_cache"] = own, True
            rewrite(concat, "autotune.Append", list(concat.inputs), [], axis=axis)
