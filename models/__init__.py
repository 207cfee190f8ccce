"""The built-in models, by their names for `--model`."""

BUILT_IN = {
    "segdecnet": "towers.models.segdecnet:SegDecNet",
}
