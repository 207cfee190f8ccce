"""Lists the public surface, one line a promise. `version_1/surface.txt` is the first release's."""

import importlib
import inspect

import towers
from towers.cli.flags import Parser
from towers.cli.main import COMMANDS
from towers.models import BUILT_IN

RECORDS = ("Case", "Confusion", "Curves", "Gallery", "Headline", "Histogram", "Review")


def surface():
    layers, review = towers.layers, importlib.import_module("towers.tasks.review")
    things = {name: getattr(towers, name) for name in towers.__all__}
    things |= {f"layers.{name}": getattr(layers, name) for name in layers.__all__}
    things |= {f"review.{name}": getattr(review, name) for name in RECORDS}
    for reference in BUILT_IN.values():
        module, name = reference.split(":")
        things[reference] = getattr(importlib.import_module(module), name)
    for name, thing in things.items():
        yield from _described(name, thing)
        for member in dir(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and not hasattr(Exception, member):
                yield from _described(f"{name}.{member}", getattr(thing, member))
    for command in COMMANDS:
        parser = Parser(command, "")
        importlib.import_module(f"towers.cli.{command}").add_flags(parser)
        for action in parser._actions:
            yield from (f"towers {command} {flag}" for flag in action.option_strings)


def required(lines):
    return {line for line in lines if line.endswith(" required")}


def keys_of(value, path):
    """The paths of a JSON value's keys."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys_of(inner, f"{path}.{key}")
    elif isinstance(value, list) and value:
        yield from keys_of(value[0], f"{path}[]")


def _described(name, thing):
    yield name
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if not callable(thing) or is_error:
        return
    for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
        label = f"{name}({parameter.name})"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({parameter.kind.description})"
            continue
        yield label
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{label} at {place}"
        if parameter.default is parameter.empty:
            yield f"{label} required"
        elif isinstance(parameter.default, str | int | float | tuple | None):
            yield f"{label} = {parameter.default!r}"
