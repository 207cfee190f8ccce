"""Runs an ONNX file in OpenVINO as the docs say, and ends at once if that reaches for a network.

python openvino_client.py MODEL INPUTS.npz OUTPUTS.npz
"""

import os
import sys


def refuse_networks(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        os._exit(9)


def main(path, inputs, outputs):
    import numpy as np
    import onnx
    import openvino

    model = onnx.load(path)
    for default in [each for each in model.graph.initializer if each.name == "original_size"]:
        model.graph.initializer.remove(default)
    core = openvino.Core()
    exact = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", exact)
    found = compiled(dict(np.load(inputs)))
    np.savez(outputs, **{each.name: found[each.name] for each in model.graph.output})


if __name__ == "__main__":
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.addaudithook(refuse_networks)
    main(*sys.argv[1:])
