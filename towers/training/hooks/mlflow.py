"""Logs a run's settings and figures to the MLflow store that MLFLOW_TRACKING_URI names."""

from __future__ import annotations

import math
import os
import re
import time
from typing import Any

from towers.errors import UserError, needing_extra
from towers.internals.console import log
from towers.training.hook import Hook, Start, Step
from towers.training.hooks.metrics_log import scalars_of

# MLflow would report its use to its makers, and hold up a step for minutes if its server is away.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")

with needing_extra("mlflow", "--hook mlflow"):
    import mlflow
    from mlflow.entities import Metric, Param, RunTag

_SECONDS_BETWEEN_TRIES = 120
_METRICS_A_REQUEST = 1000  # MLflow's limit.


class MLflow(Hook):
    """One MLflow run for each run folder, which goes on when that is resumed.

    Once the store has taken a run, no failure of it stops training. The figures wait for it.
    """

    def __init__(self) -> None:
        self._start: Start | None = None  # Only the chief has one.
        self._client: Any = None  # Only while the store works.
        self._run_id = ""
        self._unsent: list[Metric] = []
        self._failed_at = -math.inf

    def state(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def restore(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def begin(self, start: Start) -> None:
        if not start.is_chief:
            return
        self._start, self._client = start, None
        if self._run_id:
            self._send()
            return
        try:
            self._open(start)
        except Exception as error:  # Those of its database's driver get through.
            raise UserError(
                f"MLflow's store cannot take this run: {_reason(error)}. Set MLFLOW_TRACKING_URI "
                "to a server that is up or to a database, such as sqlite:///mlflow.db, or leave "
                "out the hook."
            ) from None

    def __call__(self, step: Step) -> None:
        if self._start and step.is_logged:
            now = int(time.time() * 1e3)
            self._unsent += [
                Metric(_key(f"{step.stage}/{split}/{name}"), value, now, step.step)
                for split, scalars in scalars_of(step).items()
                for name, value in scalars.items()
                if value is not None
            ]
            if self._client or time.monotonic() - self._failed_at > _SECONDS_BETWEEN_TRIES:
                self._send()

    def end(self) -> None:
        self._send(is_last=True)

    def _send(self, is_last: bool = False) -> None:
        if not self._start:
            return
        try:
            if not self._client:
                self._open(self._start)
            while self._unsent:
                self._client.log_batch(self._run_id, self._unsent[:_METRICS_A_REQUEST])
                del self._unsent[:_METRICS_A_REQUEST]
            if is_last:
                self._client.set_terminated(self._run_id)
        except Exception as error:
            self._client, self._failed_at = None, time.monotonic()
            outcome = "Training goes on, and its figures are sent when the store is back."
            if is_last:
                outcome = f"It lacks {len(self._unsent)} figures, which metrics.jsonl has."
            log.warning(f"MLflow's store failed: {_reason(error)}. {outcome}")

    def _open(self, start: Start) -> None:
        client = mlflow.MlflowClient()
        if not self._run_id or not _exists(client, self._run_id):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "towergrad")
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            run_name = os.path.basename(os.path.normpath(start.model_dir))
            gone = self._run_id
            self._run_id = client.create_run(experiment, run_name=run_name).info.run_id
            if gone:
                log.warning(f"MLflow no longer has the run {gone}. Logging to {self._run_id}.")
        logged = client.get_run(self._run_id).data.params
        client.update_run(self._run_id, status="RUNNING")
        settings = {_key(name): str(value) for name, value in start.settings.items()}
        # MLflow never changes a parameter, so one that is new on resuming becomes a tag.
        changed = [RunTag(k, v) for k, v in settings.items() if logged.get(k, v) != v]
        params = [Param(k, v) for k, v in settings.items() if k not in logged]
        client.log_batch(self._run_id, params=params, tags=changed)
        self._client = client


def _exists(client: Any, run_id: str) -> bool:
    """A deleted run can still be read, until `mlflow gc` removes it."""
    try:
        return bool(client.get_run(run_id).info.lifecycle_stage == "active")
    except mlflow.MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise


def _reason(error: Exception) -> str:
    """On one line, and without a password that the URI may hold."""
    return re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split())).rstrip(".")


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
