"""The order of slice files, from the numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

NUMBER_PATTERN = re.compile(r"(\D*?)([-+−]?)(\d+)((?:\.\d+)*)")
#: After one of these, or at the start of a name, a hyphen can only be a sign.
SEPARATORS = ("_", "=", " ", "-", "(", "[", ",", "/")


class _Number(NamedTuple):
    """A number and the text before it. `fraction` is the rest from the first dot, as in .25."""

    prefix: str
    sign: str
    integer: str
    fraction: str


def sort_slices(paths: Sequence[Path]) -> list[Path]:
    """Sort by text and by number: slice-2 before slice-10, and z-1.0 before z0.25 before z0.5.

    The meaning of a hyphen or a dot is decided by comparing that number across all the names.
    """
    names = ["/" + path.as_posix().casefold() for path in paths]
    parsed = [[_Number(*groups) for groups in NUMBER_PATTERN.findall(name)] for name in names]
    columns = defaultdict(list)
    for numbers in parsed:
        for index, number in enumerate(numbers):
            columns[index, number.prefix].append(number)
    notations = {key: (_is_signed(column), _is_decimal(column)) for key, column in columns.items()}
    keys = []
    for name, numbers in zip(names, parsed, strict=True):
        key = [_build_key(n, *notations[index, n.prefix]) for index, n in enumerate(numbers)]
        suffix = re.split(r"\d", name)[-1].partition(".")[0]
        keys.append(([*key, (suffix, Decimal("-Infinity"), [])], name))
    return [path for _, path in sorted(zip(keys, paths, strict=True))]


def _is_signed(column: list[_Number]) -> bool:
    """Return False if every name has the same hyphen, which then separates text and number."""
    return len({number.sign for number in column}) > 1 or column[0].prefix.endswith(SEPARATORS)


def _is_decimal(column: list[_Number]) -> bool:
    """Return False if the digits after a dot are a counter, as in 1.9 and 1.10, or in 1.2.3."""
    fractions = {number.fraction for number in column}
    is_counter = {".9", ".10"} <= fractions or {".99", ".100"} <= fractions
    return not (is_counter or any(fraction.count(".") > 1 for fraction in fractions))


def _build_key(
    number: _Number, is_signed: bool, is_decimal: bool
) -> tuple[str, Decimal, list[int]]:
    value = Decimal(number.integer + (number.fraction if is_decimal else ""))
    is_negative = is_signed and number.sign not in ("", "+")
    counters = [] if is_decimal else list(map(int, number.fraction.split(".")[1:]))
    return number.prefix, value.copy_negate() if is_negative else value, counters
