"""towergrad's side of each benchmark. Each function returns one that does a unit of work."""

from __future__ import annotations

import dataclasses
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tensorflow as tf
from timing import Counted

from towers import train
from towers.config.model_classes import load_model_class
from towers.engine.graph import Plan
from towers.engine.placement import Placement
from towers.engine.sessions import PredictEngine, TrainEngine

CLASSES = 10
_AS_PUBLISHED = {"hard_cells": 0, "outlines": False}  # The net and loss that the peers compute.
Shape = tuple[int, int, int]


def plan_and_batch(
    model: str,
    shape: Shape,
    batch_size: int,
    placement: Placement,
    options: dict[str, Any] | None = None,
    stage: int = 0,
    **settings: Any,
) -> tuple[Plan, dict[str, np.ndarray]]:
    """One of the model's stages, and a batch of noise."""
    options = (_AS_PUBLISHED if model == "segdecnet" else {}) | (options or {})
    net, rng = load_model_class(model)(**options), np.random.default_rng(0)
    batch = {
        "image": rng.integers(0, 256, (batch_size, *shape), np.uint8),
        "label": rng.integers(0, 2, batch_size),
    }
    if net.task != "classification":
        batch["mask"] = (rng.random((batch_size, *shape[:2])) < 1e-3).astype(np.uint8)
        batch["has_mask"] = np.ones(batch_size, np.float32)
    plan = Plan(
        model=net,
        stage=dataclasses.replace(net.stages()[stage], batch_size=batch_size),
        inputs={name: tf.TensorSpec(v.shape[1:], v.dtype) for name, v in batch.items()},
        num_classes=CLASSES,
        placement=placement,
        **settings,
    )
    return plan, plan.slicing.arrange(batch | {"key": np.arange(batch_size)})


def step(
    model: str,
    shape: Shape,
    batch_size: int = 1,
    towers: int = 1,
    device_type: str = "cpu",
    mirrored: bool = False,
    shards: int | None = None,
    **settings: Any,
) -> Callable[[], object]:
    """A training step of the bare graph, optimiser included, on a fixed batch."""
    placement = Placement(towers=towers, device_type=device_type, mirrored=mirrored, shards=shards)
    plan, batch = plan_and_batch(model, shape, batch_size, placement, **settings)
    engine = TrainEngine(plan, {})
    return Counted(
        lambda: engine.step(batch, rate=1e-4), _gigaflop(engine.graph.turns[0].gradients)
    )


def inference(shape: Shape) -> Callable[[], object]:
    """Both halves of SegDecNet on one image."""
    plan, batch = plan_and_batch("segdecnet", shape, 1, Placement(), stage=1)
    with TrainEngine(plan, {}) as initial:
        engine = PredictEngine(plan)
        engine.load(initial.state())
    return lambda: engine.predict(batch)


def _gigaflop(results: Mapping[str, tf.Tensor]) -> float:
    """In the products and convolutions that are really run, so less where a DFT saves some."""
    needed: set[tf.Operation] = set()
    pending = {tensor.op for tensor in results.values()}
    while pending:
        needed |= pending
        pending = {tensor.op for op in pending for tensor in op.inputs} - needed
    return sum(map(_multiply_adds, needed)) * 2 / 1e9


def _multiply_adds(op: tf.Operation) -> int:
    if "MatMul" in op.type:
        turned = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return op.outputs[0].shape.num_elements() * op.inputs[0].shape[-2 if turned else -1]
    if op.type.startswith(("Conv2D", "Conv3D")):
        kernel = op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1]
        result = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
        return kernel.shape.num_elements() * result.shape[:-1].num_elements()
    return 0


def trainer(model: str, shape: Shape, batch_size: int, towers: int) -> Callable[[], object]:
    """A step of the whole trainer on JPEG files, with the model's augmentation and all logging."""
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    is_defect = load_model_class(model).task == "defect"
    classes = ["good", "defect"] if is_defect else list(map(str, range(CLASSES)))
    for index in range(10 * max(batch_size, 4)):
        path = Path(folder.name, "data", classes[index % len(classes)], f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), rng.integers(0, 256, shape, np.uint8))
    may_step, stepped = threading.Semaphore(0), threading.Semaphore(0)

    def wait_for_turn(_: object) -> None:
        stepped.release()
        may_step.acquire()

    def run() -> None:
        logging.getLogger("towers").setLevel(logging.ERROR)
        train(
            model,
            f"{folder.name}/data",
            model_dir=f"{folder.name}/run",
            hooks=[wait_for_turn],
            image_size=shape[:2],
            batch_size=batch_size,
            num_gpus=towers,
            device="cpu",
            train_steps=10**6,
            window="none",  # As in the bare step.
            steps_per_checkpoint=10**6,
        )

    def wait_for_step() -> None:
        while not stepped.acquire(timeout=1):
            if not thread.is_alive():
                raise RuntimeError("The trainer has failed.")

    (thread := threading.Thread(target=run, daemon=True)).start()
    wait_for_step()
    return lambda: (may_step.release(), wait_for_step())


def decision_stage(images: int, steps: int, cached: bool) -> Callable[[], object]:
    """SegDecNet's whole `dec` stage at 640x256, from `seg`'s checkpoint to its own."""
    logging.getLogger("towers").setLevel(logging.ERROR)
    rng, seg = np.random.default_rng(0), tempfile.TemporaryDirectory()
    data = {
        "image": rng.integers(0, 256, (images, 640, 256), np.uint8),
        "label": np.arange(images) % 2,
    }
    common: dict[str, Any] = {"val_fraction": 0, "device": "cpu"}
    train("segdecnet", data, model_dir=seg.name, stage="seg", train_steps=1, **common)

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(seg.name, folder, dirs_exist_ok=True)
            train(
                "segdecnet",
                data,
                model_dir=folder,
                stage="dec",
                train_steps=steps,
                steps_per_eval=steps,
                feature_cache_gb=4 * cached,
                **common,
            )

    return run
