"""Feeds a graph the results of `context.frozen`, from the store wherever that has them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.feature_store import Cropped, FeatureStore, joined, picture_keys
from towers.engine.graph import TowerGraph
from towers.engine.op_search import ancestors, is_random
from towers.engine.variables import checksum

Feed = dict[tf.Tensor, Any]


class FrozenFeatures:
    """A result is found by its pictures and its weights, so a fine-tuned net gets none of old."""

    def __init__(
        self,
        graph: TowerGraph,
        session: tf.compat.v1.Session,
        state: Mapping[str, np.ndarray],
        changing: Collection[str],
    ) -> None:
        self._graph, self._session, self._salts = graph, session, dict[int, str]()
        tower = graph.towers[0]
        varying = {graph.inputs["key"], graph.progress, graph.positions, *graph.all_sums}
        for number, call in enumerate(tower.context.frozen_calls if graph.plan.features else ()):
            behind = ancestors(call.results)
            weights = {name: state[name] for name, x in tower.values.items() if x in behind}
            is_steady = not (behind & varying or any(is_random(x.op) for x in behind))
            if is_steady and not set(weights) & set(changing):
                self._salts[number] = f"{number} {graph.plan.precision} {checksum(weights)}"

    def feeds(self, feed: Feed) -> Feed:
        store, found = self._graph.plan.features, Feed()
        for number in self._salts:
            assert store
            found |= self._results(store, number, feed)
        return found

    def _results(self, store: FeatureStore, number: int, feed: Feed) -> Feed:
        """Those of that call on every tower. The towers compute the ones that are not stored."""
        calls = [tower.context.frozen_calls[number] for tower in self._graph.towers]
        # Without the run options, since hosts do this unequally often and must stay in step.
        pictures = self._session.run([call.pictures for call in calls], feed)
        owned = [picture_keys(arrays, self._salts[number]) for arrays in pictures]
        maps: dict[bytes, Any] = {}
        missing: dict[int, list[int]] = defaultdict(list)
        for tower, own in enumerate(owned):
            for row, key in enumerate(own):
                if key not in maps and maps.setdefault(key, store.get(key)) is None:
                    missing[tower].append(row)
        computed = self._session.run(
            {tower: calls[tower].results for tower in missing},
            feed | {calls[tower].rows: rows for tower, rows in missing.items()},
        )
        for tower, rows in missing.items():
            for row, *results in zip(rows, *computed[tower], strict=True):
                maps[key := owned[tower][row]] = list(map(Cropped.of, results))
                store.offer(key, maps[key])
        return {
            tensor: joined([maps[key][place] for key in own], tensor)
            for each, own in zip(calls, owned, strict=True)
            for place, tensor in enumerate(each.results)
        }
