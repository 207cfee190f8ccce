"""The report on defect detection, in a quality engineer's terms."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from towers.tasks.defect.guard.limits import CAUSE, CAUSES
from towers.tasks.review import (
    ERRORS_PICTURED,
    Bars,
    Case,
    Chart,
    Confusion,
    Curves,
    Gallery,
    Headline,
    Histogram,
    Review,
    lowest,
)
from towers.tasks.scores import (
    VERDICTS,
    flagged_at,
    flagged_in,
    has_regions,
    is_usable,
    precision_recall,
    rate_interval,
)

if TYPE_CHECKING:
    from towers.tasks.base import Arrays, Metrics

_NEAR_ERRORS = 3
_OPTIMISTIC = "Optimistic: its threshold is picked on the scored split itself"
_MEANINGS = {
    "defective": "Images whose label is defective.",
    "average_precision": "The area under the precision-recall curve. It needs no threshold.",
    "auroc": "The chance that a defective image scores higher than a good one.",
    "mask_max_average_precision": "Average precision if the heat map's peak were the score.",
    "threshold": "An image is flagged if its score is at least this.",
    "threshold_source": "How the threshold was chosen.",
    "false_alarms": "Good images that are flagged.",
    "misses": "Defective images that pass.",
    "unusable": "Images that cannot be judged, as after a lamp's fault. They count as flagged.",
    "miss_rate_interval_95": "Where the true share of missed defects lies, by Wilson's interval.",
    "false_alarm_rate_interval_95": "The same for the share of good images that are flagged.",
    "accuracy": "The share of right verdicts. It says little where defects are rare.",
    "mask_iou": "Overlap over union of true and predicted masks, on the prediction's coarse grid.",
    "min_area": "Regions of fewer pixels are dropped. An image with none left is good.",
    "false_alarm_rate": "The share of good images that it aimed to flag.",
    "target_recall": "The share of defects that it aimed to flag.",
    "pixel_size": "Millimetres a pixel.",
    "calibrated_on": "The data on which towers calibrate fitted the threshold.",
    "pixel_auroc": "The chance that a defect's pixel is higher on the map than a good pixel.",
    "kind_accuracy": "Of the flagged defects, the share whose strongest region has the right kind.",
    "false_alarms_at_zero_misses": f"The price of catching every defect. {_OPTIMISTIC}.",
    "best_f1_on_this_split": f"The best F1 of any threshold. {_OPTIMISTIC}, as in papers.",
    "best_f1_threshold_on_this_split": "That threshold. No verdict uses it.",
    "false_alarms_at_best_f1_on_this_split": f"{_OPTIMISTIC}.",
    "misses_at_best_f1_on_this_split": f"{_OPTIMISTIC}.",
}


def review_defects(records: Arrays, figures: Metrics) -> Review:
    defective, scores = records["label"] == 1, records["score"]
    flagged = flagged_in(records, threshold := figures["threshold"])
    codes = records.get(CAUSE, np.zeros(len(scores), int))
    too_small = np.where(flagged_at(scores, threshold) & ~flagged, ", no region of min_area", "")
    causes = [
        f", not usable since {CAUSES[n]}" if n else why
        for n, why in zip(codes, too_small, strict=True)
    ]
    places = max((_places(score, threshold) for score in scores.tolist()), default=3)

    def gallery(title: str, caption: str, among: np.ndarray, fault: str = "") -> Gallery:
        """All errors, the worst first; or the few right verdicts that were nearest to one."""
        order = lowest(np.where(defective, scores, -scores), among, None if fault else _NEAR_ERRORS)
        lacking = np.where(records["has_mask"], "", ", no mask")
        cases = [
            Case(n, f"{score_beside(scores[n], threshold)}{lacking[n]}{causes[n]}", fault)
            for n in order
        ]
        return Gallery(title, caption, cases, pictured=ERRORS_PICTURED)

    return Review(
        headlines=[
            _errors("Missed defects", figures["misses"], int(defective.sum())),
            _errors("False alarms", figures["false_alarms"], int((~defective).sum())),
            Headline(
                "Threshold",
                f"{threshold:.{max(places, _places(0, threshold), _places(1, threshold))}f}",
                figures["threshold_source"],
            ),
            Headline("Average precision", figures["average_precision"], "1 is a perfect ranking"),
            Headline("Mask IoU", figures["mask_iou"], "on the heat map's grid"),
        ],
        charts=_charts(records, flagged, figures),
        galleries=[
            gallery("Misses", "Every defective image that passed.", defective & ~flagged, "missed"),
            gallery(
                "False alarms",
                "Every good image that was flagged.",
                ~defective & flagged,
                "false alarm",
            ),
            gallery("Closest to a miss", "Rightly flagged, by the least.", defective & flagged),
            gallery(
                "Closest to a false alarm", "Rightly passed, by the least.", ~defective & ~flagged
            ),
        ],
        panel_titles=("image", "true mask", "heat map"),
        meanings=_MEANINGS,
    )


def score_beside(score: float, threshold: float) -> str:
    return f"score {score:.{_places(float(score), threshold)}f}"


def _places(score: float, threshold: float) -> int:
    """At least three, and as many as it takes to see on which side of the threshold a score is."""
    return next((n for n in range(3, 13) if f"{score:.{n}f}" != f"{threshold:.{n}f}"), 3)


def _errors(title: str, count: int, total: int) -> Headline:
    if not total:
        return Headline(title, None, "this split has no such image")
    low, high = rate_interval(count, total)
    return Headline(title, f"{count} of {total}", f"95% interval: {low:.1%} to {high:.1%}")


def _charts(records: Arrays, flagged: np.ndarray, figures: Metrics) -> list[Chart]:
    defective, scores = records["label"] == 1, records["score"]
    counts = np.bincount(2 * defective + flagged, minlength=4).reshape(2, 2)
    name = "threshold by hand" if figures["threshold_source"] == "by hand" else "stored threshold"
    also = (
        f" Regions of under {figures['min_area']} pixels are dropped, so a high score may pass."
        if "min_area" in figures
        else ""
    )
    charts = [
        Histogram(
            "Scores",
            f"The wider the gap between the colours, the safer the threshold.{also}",
            axis="score",
            groups=dict(zip(VERDICTS, (scores[~defective], scores[defective]), strict=True)),
            marks={name: figures["threshold"]},
        ),
        Confusion("Confusion matrix", f"At the {name}.{also}", names=VERDICTS, counts=counts),
    ]
    if len(kinds := figures.get("by_kind", {})) > 1:
        rates = {k: 1 - n["misses"] / n["count"] if n["count"] else None for k, n in kinds.items()}
        charts.append(Bars("Found, by kind", "The share of images that is flagged.", shares=rates))
    if figures["average_precision"] is None:
        return charts
    verdicts, caption = {name: flagged}, f"Of the verdicts, at any threshold.{also}"
    if not also and is_usable(records).all():  # Those figures go by the scores alone.
        best = flagged_at(scores, figures["best_f1_threshold_on_this_split"])
        verdicts["best F1, picked on this split"] = best
        caption = (
            "Optimistic, at a threshold picked on this split as in papers: "
            f"{figures['misses_at_best_f1_on_this_split']} missed, "
            f"{figures['false_alarms_at_best_f1_on_this_split']} falsely flagged."
        )
    curve = Curves(
        "Precision and recall",
        caption,
        axes=("recall: defects that are flagged", "precision: flags that are right"),
        lines={"": _curve_of_verdicts(records)},
        points={
            key: (defective[found].sum() / defective.sum(), defective[found].mean())
            for key, found in verdicts.items()
            if found.any()
        },
        shares=True,
    )
    return [curve, *charts]


def _curve_of_verdicts(records: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Every threshold flags an unusable frame, and none an image whose regions are too small."""
    scores, usable = records["score"].astype(np.float64), is_usable(records)
    never = usable & ~has_regions(records)
    ranked = np.select([never, usable], [scores.min() - 1, scores], scores.max() + 1)
    recalls, precisions = precision_recall(records["label"], ranked)
    return (recalls[:-1], precisions[:-1]) if never.any() else (recalls, precisions)
