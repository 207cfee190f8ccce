"""TensorFlow Serving's REST protocol: JSON to arrays, and arrays and a model's facts to JSON."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from towers.config.fields import refuse_unknown
from towers.errors import UserError
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, Arrays
from towers.serving.files import count_pixels, for_the_graph, past_limit
from towers.serving.options import Options
from towers.serving.refusal import Refusal
from towers.tasks.defect.pictures import HEAT_MAPS, KIND_MAPS

MASKS = (*HEAT_MAPS, *KIND_MAPS)
# For each NumPy kind of input: the types that JSON may give for it, and their name.
_ACCEPTED: dict[str, tuple[set[type], str]] = {
    "f": ({float, int}, "numbers"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "b": ({bool}, "true or false"),
}


@dataclass(frozen=True)
class Query:
    signature: str
    inputs: Arrays
    in_rows: bool  # Asked with "instances", and so answered with "predictions".
    files: list[bytes]  # As they were sent.


def parse_query(
    body: bytes, signatures: Mapping[str, Any], options: Options, stored_white: bool = False
) -> Query:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not JSON: {error}.") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise UserError('The body must be a JSON object with either "instances" or "inputs".')
    signature = request.get("signature_name", "") or DEFAULT
    refuse_unknown([str(signature)[:100]], sorted(signatures), "signature_name")
    tensors, in_rows = signatures[signature].inputs, "instances" in request
    names = sorted(tensors)
    if in_rows:
        rows = [_by_name(row, names) for row in _batch("instances", request["instances"], options)]
        columns = {name: [row[name] for row in rows] for name in names}
    else:
        columns = _by_name(request["inputs"], names)
    if len({len(_batch(name, column, options)) for name, column in columns.items()}) > 1:
        raise UserError("The inputs differ in length. Give each one value an instance.")
    inputs = {name: _array(name, columns[name], tensors[name]) for name in names}
    files = {f"{IMAGE_BYTES}[{n}]": file for n, file in enumerate(inputs.get(IMAGE_BYTES, ()))}
    pixels = sum(count_pixels(what, file, options.max_pixels) for what, file in files.items())
    if pixels > options.max_request_pixels:
        raise Refusal(
            413,
            f"The files have {pixels:,} pixels in all, past the limit of "
            f"{options.max_request_pixels:,}. Split the request, or raise --max_request_pixels.",
            past_limit(options.max_request_pixels),
        )
    if files:
        inputs[IMAGE_BYTES] = np.array(
            [for_the_graph(*each, stored_white) for each in files.items()], object
        )
    return Query(signature, inputs, in_rows, list(files.values()))


def wants_masks(text: str, signature: Any) -> bool:
    """`text` is the value of `mask` in the URL."""
    if text.lower() not in ("true", "false"):
        raise UserError(f"mask must be true or false, not {text!r:.40}.")
    if text.lower() == "false" and set(signature.outputs) <= set(MASKS):
        raise UserError("This model gives nothing but its mask. Leave out mask=false.")
    return text.lower() == "true"


def format_answer(outputs: Arrays, in_rows: bool) -> str:
    columns = {name: _as_lists(name, values) for name, values in outputs.items()}
    answer: Any = columns
    if len(columns) == 1:  # The protocol leaves out the name of a lone output.
        (answer,) = columns.values()
    elif in_rows:
        rows = zip(*columns.values(), strict=True)
        answer = [dict(zip(columns, row, strict=True)) for row in rows]
    return json.dumps({"predictions" if in_rows else "outputs": answer}, separators=(",", ":"))


def version_status(version: int, error: str = "") -> dict[str, Any]:
    return {
        "version": str(version),
        "state": "END" if error else "AVAILABLE",
        "status": {"error_code": "UNKNOWN" if error else "OK", "error_message": error},
    }


def model_metadata(name: str, version: int, signatures: Mapping[str, Any]) -> dict[str, Any]:
    described = {
        key: MessageToDict(
            signature, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for key, signature in signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": described}},
    }


def _batch(what: str, value: Any, options: Options) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise UserError(f"{what} must be a list with one item an instance, and at least one.")
    if len(value) > options.max_instances:
        raise Refusal(
            413,
            f"The request has {len(value)} instances, past the limit of {options.max_instances}. "
            "Split it, or raise --max_instances.",
        )
    return value


def _by_name(value: Any, names: list[str]) -> dict[str, Any]:
    """A lone input may come without its name."""
    if len(names) == 1 and (not isinstance(value, dict) or set(value) == {"b64"}):
        return {names[0]: value}
    if not isinstance(value, dict) or sorted(value) != names:
        given = list(value) if isinstance(value, dict) else value
        raise UserError(f"This signature takes the inputs {names}, not {reprlib.repr(given)}.")
    return value


def _array(name: str, column: list[Any], tensor: Any) -> np.ndarray:
    if tensor.dtype == tf.string:
        return np.array([_bytes(f"{name}[{i}]", value) for i, value in enumerate(column)], object)
    dtype = np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype)
    shape = [dimension.size for dimension in tensor.tensor_shape.dim[1:]]
    kinds, words = _ACCEPTED[dtype.kind]
    if dtype.kind in "iu":
        words += f" from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
    wanted = f"Each instance of {name} must be {words} in the shape {shape}"
    array = np.array(column, object)  # Or one long text among numbers would widen them all.
    fits = (
        size == own or (size < 0 < own) for size, own in zip(shape, array.shape[1:], strict=False)
    )
    if array.ndim != len(shape) + 1 or not all(fits):
        raise UserError(f"{wanted}, not {list(array.shape[1:])}.")
    with contextlib.suppress(OverflowError):
        if set(map(type, array.flat)) <= kinds:
            return array.astype(dtype)
    raise UserError(f"{wanted}, but other values are among them.")


def _bytes(what: str, value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
        # Line breaks are what the base64 command writes by default.
        text = "".join(value["b64"].split())
        if ("-" in text or "_" in text) and re.fullmatch(r"[\w=-]+", text):
            raise UserError(
                f"{what} is in URL-safe base64, which has - and _. Send standard base64, with + "
                "and / in their place."
            )
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f'{what} must be {{"b64": "..."}}, with the bytes in base64.') from None


def _as_lists(name: str, values: np.ndarray) -> list[Any]:
    def as_json(value: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(value).decode()}
        return value.decode(errors="replace")

    return list(
        (np.frompyfunc(as_json, 1, 1)(values) if values.dtype == object else values).tolist()
    )
