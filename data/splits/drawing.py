"""Seeded, stratified splits and folds that keep groups and copies of an image together.

Groups are ordered by a hash of seed and name, so the order of the samples plays no part.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from towers.data.io.problems import some
from towers.data.layouts.folders import folder_of
from towers.data.source import NO_LABEL, Dataset, Source, Subset, lacking_masks
from towers.data.splits.balancing import balanced
from towers.data.splits.folds import read_folds
from towers.data.splits.leaks import families_of, image_keys, on_leaks, related
from towers.data.splits.linking import Links
from towers.data.splits.pooling import pooled
from towers.errors import UserError

TEST_FRACTION = 0.2
UNSEEN, VALIDATED, TRAINED = range(3)  # What the weights that a run starts from made of a sample.

Uses = Callable[[Source], np.ndarray]


def split_dataset(
    dataset: Dataset,
    *,
    seed: int,
    val_fraction: float,
    folds_file: str | os.PathLike[str] | Mapping[str, int] | None = None,
    fold: int | None = None,
    test_fraction: float = TEST_FRACTION,
    uses: Uses | None = None,
    evens: bool = True,
) -> Dataset:
    """Completes the data's splits. `folds_file` may also be the result of `make_folds`.

    By their `uses`, only unseen samples may test, and none that was trained on may validate.
    If it `evens`, a split that is drawn is mended to hold every class.
    """
    if not 0 <= val_fraction < 1:
        raise UserError(f"--val_fraction must be at least 0 and below 1, not {val_fraction}.")
    if (folds_file is None) != (fold is None):
        raise UserError("--folds_file and --fold go together. Give both or neither.")
    reading, train, notes = dataset.reading, dataset.train, list(dataset.notes)
    val, test = dataset.splits.get("val"), dataset.splits.get("test")
    draw = partial(_drawn, evens, dataset.class_names)
    too_few = f"The data has too few {'unseen ' if uses else ''}samples or groups to set a"
    if folds_file is not None and fold is not None:
        folds = folds_file if isinstance(folds_file, Mapping) else read_folds(folds_file, reading)
        train, test = take_fold(pooled(dataset), folds, fold, notes)
        val = None
    if val and related(val, train).all():
        notes.append("Every image of val has a copy in train, so another val is drawn from both.")
        train, val = pooled(Dataset(train=train, val=val)), None
    if val is None and test is None and test_fraction:
        later = bool(val_fraction)
        how = partial(draw, f"test {seed}", later, reading.good_only)
        train, test = _hold_out(train, test_fraction, how, used_parts(train, uses, VALIDATED))
        notes.append(
            f"The data has no test split, so {len(test)} samples were set aside by seed {seed}."
            if test
            else f"{too_few} test split aside."
        )
    elif uses:
        train, test = _without_seen(train, test, "test", uses, VALIDATED, notes)
        train, val = _without_seen(train, val, "val", uses, TRAINED, notes)
        if fold is not None and test is None:
            raise UserError(
                f"The run of --init_from saw every sample of fold {fold}, so none can test. Start "
                "from a run on other data, or leave out --init_from."
            )
    if reading.good_only and (defects := int(np.sum(train.labels > 0))):
        train = Subset(train, np.flatnonzero(train.labels <= 0))
        notes.append(f"The model learns from good parts, so {defects} training defects are unused.")
    if val is None and val_fraction:
        how, barred = partial(draw, f"val {seed}", False, False), used_parts(train, uses, TRAINED)
        if len(train) and barred.all():
            raise UserError(
                "The run of --init_from trained on all of these samples, so none can validate. "
                "Add new ones, or pass --val_fraction 0."
            )
        train, val = _hold_out(train, val_fraction, how, barred)
        if val is None:
            notes.append(f"{too_few} validation split aside.")
    if not len(train):
        raise UserError("The data has no training samples. Add a train split, or use other folds.")
    result = replace(dataset, train=train, val=val, test=test)
    return replace(result, notes=(*notes, *split_warnings(result)))


def make_folds(dataset: Dataset, count: int, seed: int) -> dict[str, int]:
    """A fold for every group of every split, with each class spread evenly."""
    source = pooled(dataset)
    strata, kinds = stratified_units(source, f"folds {seed}"), _kinds(source)
    available = sum(len(units) for units in strata.values())
    if not 2 <= count <= available:
        raise UserError(
            f"Cannot make {count} folds of {available} independent groups. "
            "Use at least 2 folds, and no more than there are groups."
        )
    folds, sizes = {}, [0] * count
    for label, units in strata.items():
        shares = [0] * count
        weighted = [(int(np.sum(kinds[unit] == label)), unit) for unit in units]
        for weight, unit in sorted(weighted, key=lambda pair: -pair[0]):
            # Groups without the rarest class only have to level the folds' sizes.
            rarest = label == next(iter(strata)) or len(unit) == 1
            fold = min(range(count), key=lambda k: (shares[k] * rarest, sizes[k]))
            shares[fold] += weight
            sizes[fold] += len(unit)
            folds.update({source.groups[index]: fold for index in unit})
    return dict(sorted(folds.items()))


def fingerprint(dataset: Dataset) -> str:
    """Differs if a sample, its label or its split does; the data's path plays no part."""
    digest = hashlib.sha256()
    for split, source in dataset.splits.items():
        # A stream's head may be another each time.
        for index, name in enumerate(() if source.is_stream else source.names):
            entry = split, name, int(source.labels[index]), source.content_key(index)
            digest.update(ascii(entry).encode())
    return digest.hexdigest()[:16]


def _kinds(source: Source) -> np.ndarray:
    """Labels, with each kind of defect apart, and so those without a mask: no split takes all."""
    kinds = np.array([source.known(index).kind + 1 for index in range(len(source))], np.int64)
    return 2 * (256 * source.labels + kinds) + lacking_masks(source)


def stratified_units(source: Source, salt: str) -> dict[int, list[list[int]]]:
    """Shuffled units of samples that must stay together, under each unit's rarest kind."""
    links = Links(len(source))
    for keys in (source.groups, image_keys(source), families_of(source)):
        links.join_equal(keys)
    linked = defaultdict(list)
    for index in range(len(source)):
        linked[links.first(index)].append(index)
    units = {min(source.groups[index] for index in unit): unit for unit in linked.values()}

    labels = _kinds(source).tolist()
    rarity = {label: (count, -label) for label, count in Counter(labels).items()}
    strata: dict[int, list[list[int]]] = {
        label: [] for label in sorted(rarity, key=rarity.__getitem__)
    }
    for name in sorted(
        units, key=lambda name: hashlib.sha256(ascii((salt, name)).encode()).digest()
    ):
        rarest = min((labels[index] for index in units[name]), key=rarity.__getitem__)
        strata[rarest].append(units[name])
    return {label: members for label, members in strata.items() if members}


def units_of(source: Source) -> list[list[int]]:
    """The samples of each part or group, which must stay together."""
    return [unit for units in stratified_units(source, "").values() for unit in units]


def used_parts(source: Source, uses: Uses | None, least: int) -> np.ndarray:
    """The samples that had at least this use, with all that must stay together with them."""
    barred = uses(source) >= least if uses else np.zeros(len(source), bool)
    for unit in units_of(source) if barred.any() else ():
        barred[unit] = barred[unit].any()
    return barred


def _without_seen(
    train: Source, given: Source | None, split: str, uses: Uses, least: int, notes: list[str]
) -> tuple[Source, Source | None]:
    """Moves what is barred from a split that the data or a fold gives to training."""
    if given is None or not (barred := used_parts(given, uses, least)).any():
        return train, given
    notes.append(
        f"The run of --init_from saw {barred.sum()} samples of {split}, so they train instead."
    )
    kept, moved = _divide(given, barred)
    both = Dataset(train=train, val=moved) if split == "val" else Dataset(train=train, test=moved)
    return pooled(both), kept if len(kept) else None


def _hold_out(
    source: Source, fraction: float, draw: Callable[[Source, float], np.ndarray], barred: np.ndarray
) -> tuple[Source, Source | None]:
    held = draw(source, fraction)
    if (held & barred).any():  # The others must make up the number, as far as they can.
        free, held = np.flatnonzero(~barred), ~barred
        if (share := fraction * len(source) / max(len(free), 1)) < 1:
            held[free] = draw(Subset(source, free), share)
    return _divide(source, held) if held.any() else (source, None)


def _drawn(
    evens: bool,
    class_names: Sequence[str],
    salt: str,
    another_follows: bool,
    takes_all_defects: bool,
    source: Source,
    fraction: float,
) -> np.ndarray:
    """About `fraction` of each stratum: at least one unit, but never all."""
    held, strata = np.zeros(len(source), bool), stratified_units(source, salt)
    for units in strata.values():
        wanted, taken = fraction * sum(map(len, units)), 0
        kept = max(reversed(units), key=len)  # One outsize group must not become the test set.
        others = [unit for unit in units if unit is not kept]
        chosen = []
        for unit in others:
            if taken + len(unit) / 2 <= wanted:
                chosen.append(unit)
                taken += len(unit)
        for unit in chosen or sorted(others, key=len)[:1]:
            held[unit] = True
    units = [unit for members in strata.values() for unit in members]
    if takes_all_defects:  # Training has no use for them.
        for unit in (unit for unit in units if (source.labels[unit] > 0).all()):
            held[unit] = True
    elif evens:
        held = balanced(source, held, units, 1 + another_follows, class_names)
    return held


def _divide(source: Source, held: np.ndarray) -> tuple[Source, Source]:
    return Subset(source, np.flatnonzero(~held)), Subset(source, np.flatnonzero(held))


def take_fold(
    source: Source, folds: Mapping[str, int], fold: int, notes: list[str]
) -> tuple[Source, Source]:
    if fold not in folds.values():
        raise UserError(
            f"There is no fold {fold}. Choose from {some(sorted({*folds.values()}), 20)}."
        )
    groups = [_listed_as(*pair, folds) for pair in zip(source.groups, source.names, strict=True)]
    held = np.array([folds.get(group) == fold for group in groups], bool)
    if not held.any():
        raise UserError(
            f"Fold {fold} names {some(g for g in folds if folds[g] == fold)}, but the data's "
            f"groups are {some(sorted(set(source.groups)))}. Use those names in the folds file."
        )
    if unlisted := sorted(set(groups) - set(folds)):
        notes.append(f"Groups that the folds file leaves out are never tested: {some(unlisted)}.")
    if absent := sorted(set(folds) - set(groups)):
        notes.append(f"The folds file names groups that the data lacks: {some(absent)}.")
    return _divide(source, held)


def _listed_as(group: str, name: str, folds: Mapping[str, int]) -> str:
    """A folds file may name an image or its folder, also where that is not its group."""
    return next((one for one in (group, name, folder_of(name)) if one in folds), group)


def split_warnings(dataset: Dataset) -> list[str]:
    """On classes that a split lacks, and on what lies on two sides of one."""
    labels = {split: set(source.labels.tolist()) for split, source in dataset.splits.items()}
    notes = []
    for split in ("test",) if dataset.reading.good_only else ("val", "test"):
        lacking = sorted(set().union(*labels.values()) - labels.get(split, set()) - {NO_LABEL})
        if split in labels and lacking and dataset.class_names[lacking[-1] :]:
            names = some(repr(dataset.class_names[index]) for index in lacking)
            notes.append(
                f"Warning: {split} has no sample of class {names}, so it cannot measure it."
            )
    return [*notes, *on_leaks(dataset)]
