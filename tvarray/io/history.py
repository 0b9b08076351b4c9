"""The provenance record that is stored in an output's metadata."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

#: The metadata key of the record in every format.
KEY = "tvarray"


def build_record(fields: Mapping[str, Any], previous: dict[str, Any] | None) -> dict[str, Any]:
    """Return a record with `fields`. `previous` is the record of the input image."""
    chain = {"previous": previous} if previous else {}
    return get_software_info() | dict(fields) | chain | get_software_info()


@cache
def get_software_info() -> dict[str, str]:
    from importlib.metadata import version

    return {"software": KEY, "version": version(KEY)}


def encode_record(record: dict[str, Any]) -> str:
    """Return one line of ASCII JSON, which the text fields of every format can store."""
    return json.dumps(record)


def decode_record(text: Any) -> dict[str, Any] | None:
    """Return the record in `text`, or None if it is not a tvarray record."""
    try:
        record = json.loads(text) if isinstance(text, str | bytes) else text
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.get("software") == KEY else None
