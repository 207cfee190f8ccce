"""The server's settings and limits. Imports neither TensorFlow nor the web stack."""

from __future__ import annotations

from dataclasses import dataclass

from towers.config.fields import check_fields, setting


@dataclass(frozen=True)
class Options:
    name: str | None = setting(None, "NAME in /v1/models/NAME; by default the model's")
    host: str = setting("127.0.0.1", "the address to listen on; 0.0.0.0 is every one")
    port: int = setting(8501, "0 takes any free one", least=0, below=2**16)
    runtime: str | None = setting(
        None, "of an ONNX export: onnxruntime or openvino", choices=("onnxruntime", "openvino")
    )
    verdict_log: str | None = setting(None, "a file that gets a line of JSON for each image")
    poll_seconds: float = setting(1.0, "between looks for a new version", above=0)
    max_batch: int = setting(8, "instances that are computed together", least=1)
    max_body_mb: float = setting(32.0, "of one request", above=0)
    max_header_seconds: float = setting(10.0, "for a request's header to arrive", above=0)
    max_body_seconds: float = setting(30.0, "for a request's body to arrive", above=0)
    max_instances: int = setting(64, "in one request", least=1)
    max_pixels: int = setting(40_000_000, "in one image file", least=1)
    max_request_pixels: int = setting(200_000_000, "in all files of one request", least=1)
    max_queue: int = setting(64, "requests that are being received, waiting or running", least=1)
    shutdown_seconds: int = setting(10, "after SIGTERM or Ctrl-C, for requests to finish", least=1)

    def __post_init__(self) -> None:
        check_fields(self)
