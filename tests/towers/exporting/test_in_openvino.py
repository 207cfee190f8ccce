import numpy as np
import pytest

from towers import UserError
from towers.internals import cpu

onnx = pytest.importorskip("onnx")


def test_only_the_backbone_is_rounded(monkeypatch):
    from towers.exporting.onnx_runtimes import runner

    # On a CPU without bfloat16, OpenVINO either emulates it or stays in float32.
    losses = [{1}] if cpu.has_bfloat16() else [{1}, {0}]
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)

    def row(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64])

    def node(kind, inputs, name):
        return onnx.helper.make_node(kind, inputs, [name], name)

    nodes = [
        node("MatMul", ["x", "eye"], "before"),
        node("MatMul", ["before", "eye"], "backbone/first"),
        node("Relu", ["backbone/first"], "unnamed"),
        node("MatMul", ["unnamed", "eye"], "backbone/last"),
        node("Sub", ["before", "backbone/last"], "lost"),
        node("Add", ["lost", "backbone/last"], "restored"),
        node("MatMul", ["restored", "eye"], "after"),
    ]
    eye = onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "eye")
    outputs = list(map(row, ("before", "lost", "after")))
    graph = onnx.helper.make_graph(nodes, "parts", [row("x")], outputs, [eye])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])
    x = np.arange(257, 257 + 128, 2, dtype=np.float32)[None]  # bfloat16 has no odd number here.
    found = runner(model, ["backbone/"])({"x": x})
    assert np.array_equal(found["before"], x) and np.array_equal(found["after"], x)
    assert set(np.abs(found["lost"]).flat) in losses
    with pytest.raises(UserError, match="cannot be rounded"):
        runner(model, ["elsewhere/"])
