"""TensorFlow Serving's REST `predict`, in its row and column forms, with a `context`."""

import base64
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from tf_ps.data.layout import listing
from tf_ps.data.progress import quote
from tf_ps.serving.server.protocols import json_bodies
from tf_ps.serving.server.query import Answer, Limits, Query, Refusal, TensorInfo
from tf_ps.serving.server.tensors import as_text, count_rows

_KEYS = {"instances", "inputs", "context", "signature_name"}


def read(body: bytes, features: Mapping[str, TensorInfo], limits: Limits) -> tuple[Query, bool]:
    """Also whether it has the row form."""
    fields = json_bodies.parse(body)
    if b'"b64"' in body:
        fields = {key: _decoded(value) for key, value in fields.items()}
    by_row, context = "instances" in fields, fields.get("context")
    context = {} if context is None else context
    if by_row == ("inputs" in fields) or fields.keys() - _KEYS or type(context) is not dict:
        raise Refusal(
            'The body must have either "instances", a list of rows, or "inputs", an object of '
            f'columns. It may have an object "context". This one has {listing(list(fields), 8)}.'
        )
    if fields.get("signature_name") not in (None, "", "serving_default"):
        raise Refusal('The only "signature_name" is "serving_default".')
    given = fields["instances" if by_row else "inputs"]
    if by_row and type(given) is not list:
        raise Refusal('"instances" must be a list, with an object for each row.')
    if type(given) is list and by_row and {dict}.issuperset(map(type, given)):
        limits.check_rows(len(given))
        return Query(len(given), _columns_of(given, features, limits.lenient), context), by_row
    columns = given if type(given) is dict else {_only_feature(features, context): given}
    for name, values in columns.items():
        if type(values) is not list:
            raise Refusal(f"The input {quote(name)} must be a list, with a value for each row.")
    limits.check_rows(rows := count_rows(columns))
    return Query(rows, columns, context), by_row


def write(answer: Answer, by_row: bool) -> bytes:
    outputs = {name: values.tolist() for name, values in answer.outputs.items()}
    content: Any = outputs
    if len(outputs) == 1:
        (content,) = outputs.values()
    elif by_row:
        rows = zip(*outputs.values(), strict=True)
        content = [dict(zip(outputs, row, strict=True)) for row in rows]
    key = "predictions" if by_row else "outputs"
    return json_bodies.write({key: content, "release": answer.release})


def _columns_of(
    rows: Sequence[dict[str, Any]], features: Mapping[str, TensorInfo], lenient: bool
) -> dict[str, list[Any]]:
    names = rows[0].keys()
    if lenient:
        given = set[str]().union(*rows)
        return {name: [row.get(name) for row in rows] for name in features if name in given}
    for number, row in enumerate(rows, 1):
        if row.keys() != names:
            name = min(row.keys() ^ names)
            lacking, having = (1, number) if name in row else (number, 1)
            raise Refusal(
                f"Row {lacking} lacks the feature {quote(name)}, which row {having} has. Send null "
                "for a value that is missing."
            )
    return {name: list(map(itemgetter(name), rows)) for name in names}


def _only_feature(features: Mapping[str, TensorInfo], context: Mapping[str, Any]) -> str:
    """Values may come without a name if there is but one."""
    if len(names := [name for name in features if name not in context]) != 1:
        raise Refusal(f"The values must be in objects, under the names {listing(names)}.")
    return names[0]


def _decoded(value: Any) -> Any:
    """With bytes in place of each {"b64": "..."}."""
    if type(value) is list:
        return [_decoded(each) for each in value]
    if type(value) is not dict:
        return value
    if value.keys() != {"b64"}:
        return {key: _decoded(each) for key, each in value.items()}
    try:
        return as_text(base64.b64decode(value["b64"], validate=True))
    except (TypeError, ValueError):
        raise Refusal(f'{value["b64"]!r:.40} is under "b64", but is not base64.') from None
