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
    import openvino

    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = compiled(dict(np.load(inputs)))
    np.savez(outputs, **{name: found[each] for each in compiled.outputs for name in each.names})


if __name__ == "__main__":
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.addaudithook(refuse_networks)
    main(*sys.argv[1:])
