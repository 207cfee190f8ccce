"""What the server has done, for Prometheus."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from towers.exporting.saved_model import Arrays
from towers.serving.watching import Version, Watcher
from towers.tasks.scores import VERDICTS

VERSION_HEADER = "Model-Version"
# Learnt scores crowd near 0 and 1, and those of a memory in the middle.
_NEAR_AN_END = (0.0001, 0.001, 0.003, 0.01, 0.02)
_SCORES = (*_NEAR_AN_END, *(n / 20 for n in range(1, 20)), 0.98, 0.99, 0.999, float("inf"))


class Metrics(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.registry = watcher, CollectorRegistry()
        self.registry.register(self)
        self._requests = Counter(
            "towers_requests", "To :predict.", ["version", "status"], registry=self.registry
        )
        self._seconds = Histogram(
            "towers_request_seconds",
            "Until the answer begins.",
            ["version"],
            registry=self.registry,
        )
        by_verdict = ["version", "verdict"]
        self._verdicts = Counter(
            "towers_verdicts", "Of images.", by_verdict, registry=self.registry
        )
        self._unusable = Counter(
            "towers_unusable_frames", "By cause.", ["version", "cause"], registry=self.registry
        )
        self._scores = Histogram(
            "towers_score", "Of usable frames.", by_verdict, registry=self.registry, buckets=_SCORES
        )

    def around(self, app: ASGIApp) -> ASGIApp:
        """Names the version in every answer, and counts those to `:predict`."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()

            async def sending(message: Message) -> None:
                if message["type"] == "http.response.start":
                    current = str(self._watcher.current.number)
                    version = MutableHeaders(scope=message).setdefault(VERSION_HEADER, current)
                    if scope["path"].endswith(":predict"):
                        self._requests.labels(version, message["status"]).inc()
                        self._seconds.labels(version).observe(time.perf_counter() - start)
                await send(message)

            await app(scope, receive, sending)

        return watched

    def count(self, version: Version, outputs: Arrays) -> None:
        number, causes = version.number, version.manifest.unusable_causes or []
        if "probabilities" in outputs and "labels" in outputs:
            for label in outputs["labels"]:
                self._verdicts.labels(number, label.decode(errors="replace")).inc()
        elif version.manifest.regions or {"score", "verdict", "mask"} <= set(outputs):
            codes = outputs.get("unusable_cause", np.zeros(len(outputs["score"]), int))
            for score, flagged, code in zip(
                outputs["score"], outputs["verdict"], codes, strict=True
            ):
                verdict = "unusable" if code else VERDICTS[int(flagged)]
                self._verdicts.labels(number, verdict).inc()
                if code:
                    self._unusable.labels(number, causes[code]).inc()
                else:
                    self._scores.labels(number, verdict).observe(float(score))

    def collect(self) -> Iterator[Metric]:
        """What the version that is being served says of itself."""
        manifest, number = (version := self._watcher.current).manifest, str(version.number)
        yield GaugeMetricFamily("towers_model_version", "That is being served.", version.number)
        if isinstance(threshold := manifest.calibration.get("threshold"), float | int):
            yield GaugeMetricFamily("towers_threshold", "Of that version.", threshold)
        for verdict in (*VERDICTS, "unusable") if manifest.regions else ():
            self._verdicts.labels(number, verdict)  # From 0, or a rate would miss the first.
        validation = HistogramMetricFamily(
            "towers_validation_score",
            "Of a sample of the pictures that the threshold was fitted on.",
            labels=["version", "verdict"],
        )
        for verdict, scores in manifest.validation_scores.items():
            buckets = [(floatToGoString(edge), sum(s <= edge for s in scores)) for edge in _SCORES]
            validation.add_metric([number, verdict], buckets, sum(scores))
        yield validation
