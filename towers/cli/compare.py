"""Set runs side by side: the settings that differ, and figures with mean and spread over seeds."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_table, format_value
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


def run(values: dict[str, Any], typed: list[str]) -> Result:
    import_quietly("tensorflow")
    from towers.inference.comparing import compare_runs

    result = compare_runs(values["runs"], values.get("split"), values.get("csv"))
    runs, groups = result["runs"], result["groups"]
    columns = [{"run": run["model_dir"], **run["settings"], **run["figures"]} for run in runs]
    text = f"Figures on the {result['split']} split.\n\n{format_table(columns)}"
    if len(groups) < len(runs):
        table = format_table(list(map(_over_seeds, groups)))
        text += f"\n\nOver seeds, as mean +- standard deviation.\n\n{table}"
    return Result(result, "\n".join([text, *(f"Note: {note}" for note in result["notes"])]))


def _over_seeds(group: dict[str, Any]) -> dict[str, Any]:
    figures = {
        name: format_value(mean) + ("" if spread is None else f" +- {spread:.2g}")
        for (name, mean), spread in zip(
            group["mean"].items(), group["spread"].values(), strict=True
        )
    }
    return {"runs": len(group["runs"]), **group["settings"], **figures}
