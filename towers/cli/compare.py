"""Set runs side by side: the settings that differ, and figures with mean and spread over seeds.

With --data_dir, it tells whether each run is better than the first on pictures that are new to all.
"""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_table, format_value
from towers.config.settings import READING, Layer
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN... [flags]"
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the runs' folders")
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="score each run on this split; by default, its stored validation figures are shown",
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the table there, a row a run")
    parser.add_settings("labelled pictures to compare on", ("data_dir", *READING))


def run(values: dict[str, Any], typed: list[str]) -> Result:
    Layer.of({name: values[name] for name in READING if name in values})  # Refuses bad values.
    import_quietly("tensorflow")
    from towers.inference.comparing import compare_runs

    paths, split, table = values.pop("runs"), values.pop("split", None), values.pop("csv", None)
    result = compare_runs(paths, split, table, **values)
    runs, groups = result["runs"], result["groups"]
    columns = [{"run": run["model_dir"], **run["settings"], **run["figures"]} for run in runs]
    where = f"the {result['split']} split"
    where = f"{result['samples']} pictures that no run has seen" if values else where
    text = f"Figures on {where}.\n\n{format_table(columns)}"
    if len(groups) < len(runs):
        table = format_table(list(map(_over_seeds, groups)))
        text += f"\n\nOver seeds, as mean +- standard deviation.\n\n{table}"
    if errors := result.get("errors"):
        table = format_table(
            [
                {"errors": run["model_dir"], **{k: v[n] for k, v in errors.items()}}
                for n, run in enumerate(runs)
            ]
        )
        text += f"\n\n{table}"
    for other in result.get("against_first", ()):
        text += f"\n\n{_against(runs[0]['model_dir'], other)}"
    return Result(result, "\n".join([text, *(f"Note: {note}" for note in result["notes"])]))


def _against(first: str, other: dict[str, Any]) -> str:
    lines = [f"Verdicts that change from {first} to {other['model_dir']}: {len(other['changed'])}."]
    for one in other["changed"]:
        change, now = " -> ".join(one["verdicts"]), "right" if one["is_right"] else "WRONG"
        lines.append(f"  {now}  {one['sample']}: {change}")
    meaning = f"It is {other['conclusion']} by more than chance"
    if other["conclusion"] == "undecided":
        meaning = "That could be chance"
    elif other["conclusion"] == "mixed":
        meaning = f"It misses {other['more_misses']} more defects, but makes fewer errors in all"
    lines.append(
        f"{other['model_dir']} does better on {other['parts_better']} parts, and worse on "
        f"{other['parts_worse']}. {meaning} (p = {other['p_value']:.2g})."
    )
    return "\n".join(lines)


def _over_seeds(group: dict[str, Any]) -> dict[str, Any]:
    figures = {
        name: format_value(mean) + ("" if spread is None else f" +- {spread:.2g}")
        for (name, mean), spread in zip(
            group["mean"].items(), group["spread"].values(), strict=True
        )
    }
    return {"runs": len(group["runs"]), **group["settings"], **figures}
