"""What a check found, for people and for JSON."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from towers.engine.placement import Placement

TOLERANCE = 1e-4  # Of the relative L2 error.
_SHOWN = 8


@dataclass(kw_only=True)
class Comparison:
    """One batch on N towers against the same batch on one device."""

    stage: str
    case: str  # "even", "uneven", "padded", "evaluation" or "slopes".
    batch_size: int
    errors: dict[str, float]  # By what was compared, such as "gradient of conv1/weights".
    precision: str = "float32"  # In which the errors were measured.
    tolerance: float = TOLERANCE
    faults: list[str] = field(default_factory=list)  # Failures other than a difference.
    causes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def differing(self) -> list[str]:
        """The largest error first."""
        names = [name for name, error in self.errors.items() if error > self.tolerance]
        return sorted(names, key=self.errors.__getitem__, reverse=True)

    @property
    def largest_error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def passed(self) -> bool:
        return not self.differing and not self.faults


@dataclass(frozen=True)
class Report:
    model: str
    placement: Placement
    comparisons: list[Comparison]
    slopes: list[Comparison] = field(default_factory=list)  # Gradients against finite differences.

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in (*self.comparisons, *self.slopes))

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "passed": self.passed,
            "num_gpus": self.placement.towers,
            "device": self.placement.device_type,
            "placement": "mirrored" if self.placement.mirrored else "cpu",
            "shards": self.placement.shards,
            "tolerance": 0.0 if self.placement.shards else TOLERANCE,
            **{
                name: [
                    {"passed": c.passed, "differing": c.differing, **dataclasses.asdict(c)}
                    for c in getattr(self, name)
                ]
                for name in ("comparisons", "slopes")
            },
        }

    def __str__(self) -> str:
        heading = "{model}: {num_gpus} {device} tower(s), placement {placement}, against one device"
        lines = [heading.format(**self.as_dict())]
        width = max(len(comparison.stage) for comparison in self.comparisons)
        slopes = (each for each in self.slopes if each.errors)
        for c in (*self.comparisons, *slopes):
            lines.append(
                f"  {c.stage:<{width}}  {c.case:<10}  batch {c.batch_size:<3}  largest error "
                f"{c.largest_error:.1e} in {c.precision}  {'ok' if c.passed else 'FAILED'}"
            )
            details = [f"{name} differs by {c.errors[name]:.1e}" for name in c.differing[:_SHOWN]]
            if len(c.differing) > _SHOWN:
                details.append(f"and {len(c.differing) - _SHOWN} more, which --json lists")
            lines += [f"      {detail}" for detail in [*details, *c.faults]]
        notes = [note for c in (*self.comparisons, *self.slopes) for note in c.notes]
        if self.placement.shards:
            notes.append(
                "A model that mixes samples passes too, but what it learns depends on the number "
                "of shards. To rule that out, check it on several towers without --shards."
            )
        elif self.placement.towers == 1:
            notes.append("One tower cannot show that samples are mixed. Use --num_gpus 2 or more.")
        if self.placement.device_type == "gpu" and not self.placement.shards:
            notes.append(
                "This check ran without TF32, which training uses unless --tf32 is false. With "
                "--shards it tests the arithmetic that training uses."
            )
        causes = [cause for c in (*self.comparisons, *self.slopes) for cause in c.causes]
        lines += [f"Note: {note}" for note in dict.fromkeys(notes)]
        lines += [f"Likely cause: {cause}" for cause in dict.fromkeys(causes)]
        verdict = "Passed" if self.passed else "Failed"
        if shards := self.placement.shards:
            return "\n".join([*lines, f"{verdict}, with {shards} shards and bit for bit."])
        return "\n".join([*lines, f"{verdict}, at a relative tolerance of {TOLERANCE:.0e}."])
