"""Logs a run's settings and figures to the MLflow store that MLFLOW_TRACKING_URI names."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from towers.errors import UserError
from towers.training.hook import Hook, Start, Step
from towers.training.hooks.metrics_log import scalars_of

try:
    import mlflow
    from mlflow.entities import Metric, RunTag
except ImportError as error:
    raise UserError(
        f'--hook mlflow needs {error.name}. In the checkout, run: pip install ".[mlflow]"'
    ) from None


class MLflow(Hook):
    """One MLflow run for each run folder, which goes on when that is resumed."""

    def __init__(self) -> None:
        self._client: Any = None  # Only the chief has one.
        self._run_id = ""

    def state(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def restore(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def begin(self, start: Start) -> None:
        if not start.is_chief:
            return
        self._client = client = mlflow.MlflowClient()
        try:
            if not self._run_id:
                name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "towergrad")
                found = client.get_experiment_by_name(name)
                experiment = found.experiment_id if found else client.create_experiment(name)
                run_name = os.path.basename(os.path.normpath(start.model_dir))
                self._run_id = client.create_run(experiment, run_name=run_name).info.run_id
            logged = client.get_run(self._run_id).data.params
        except mlflow.MlflowException as error:
            raise UserError(
                f"MLflow's store at {mlflow.get_tracking_uri()} cannot take this run: "
                f"{error.message}. Check MLFLOW_TRACKING_URI, or leave out the hook."
            ) from None
        client.update_run(self._run_id, status="RUNNING")
        settings = {_key(name): str(value) for name, value in start.settings.items()}
        # MLflow never changes a parameter, so one that is new on resuming becomes a tag.
        changed = [RunTag(k, v) for k, v in settings.items() if logged.get(k, v) != v]
        params = [mlflow.entities.Param(k, v) for k, v in settings.items() if k not in logged]
        client.log_batch(self._run_id, params=params, tags=changed)

    def __call__(self, step: Step) -> None:
        if self._client and step.is_logged:
            metrics = [
                Metric(
                    _key(f"{step.stage}/{split}/{name}"), value, int(time.time() * 1e3), step.step
                )
                for split, scalars in scalars_of(step).items()
                for name, value in scalars.items()
                if value is not None
            ]
            self._client.log_batch(self._run_id, metrics)

    def end(self) -> None:
        if self._client:
            self._client.set_terminated(self._run_id)


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
