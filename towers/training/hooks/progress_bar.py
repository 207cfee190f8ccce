"""A bar on a terminal; elsewhere a plain line now and then."""

from __future__ import annotations

import logging
import math
import sys
import time

import numpy as np
from tqdm import tqdm

from towers.internals.console import log
from towers.training.hook import Hook, Step

_SECONDS_PER_PLAIN_LINE = 10


class ProgressBar(Hook):
    def __init__(self, stage: str, steps: range, batch_size: int, key_metric: str) -> None:
        self._batch_size, self._key_metric = batch_size, key_metric
        self._since, self._since_step = time.monotonic(), steps.start
        self._losses: list[float] = []
        self._bar = tqdm(
            desc=stage,
            initial=steps.start,
            total=steps.stop,
            bar_format="{l_bar}{bar}| {n}/{total}{postfix}, {remaining} left",
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        )

    def __call__(self, step: Step) -> None:
        self._losses += [] if step.skipped or not step.losses else [step.losses["loss"]]
        self._bar.update()
        elapsed = time.monotonic() - self._since
        due = elapsed >= (_SECONDS_PER_PLAIN_LINE if self._bar.disable else 0.5)
        if due or step.step == step.last_step:
            rate = (step.step - self._since_step) / elapsed
            loss = np.mean(self._losses or [math.nan])
            text = f"mean loss {loss:.4g} since step {self._since_step}, " * bool(step.losses)
            text += f"{rate * self._batch_size:.1f} images/s"
            self._bar.set_postfix_str(text)
            if self._bar.disable:
                left = tqdm.format_interval((step.last_step - step.step) / rate)
                log.info(f"{step.stage} {step.step}/{step.last_step}: {text}, {left} left")
            self._since, self._since_step, self._losses = time.monotonic(), step.step, []
        if step.validation:
            shown = {k: step.validation.get(k) for k in ("loss", self._key_metric)}
            text = ", ".join(f"{k} {v:.4g}" for k, v in shown.items() if v is not None)
            log.info(f"{step.stage} {step.step}/{step.last_step}: validation {text}")

    def close(self) -> None:
        self._bar.close()
