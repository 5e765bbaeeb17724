"""The names that netCDF allows, in all of its formats."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from slabio.file_formats.base import Plan

HIDDEN_ATTRS = frozenset(
    {
        "CLASS",
        "NAME",
        "_ARRAY_DIMENSIONS",
        "_Codecs",
        "_Format",
        "_IsNetcdf4",
        "_SuperblockVersion",
    }
)
"""The attribute names that the netCDF library reserves, and hides in a netCDF-4 file."""
_LONGEST = 255
_LEGAL = re.compile(r"[\w\x80-\U0010ffff]([^\x00-\x1f/\x7f]*[^\x00-\x20/\x7f])?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_names(plan: Plan, path: str) -> None:
    """Check the name of every group, variable, dimension and attribute that `plan` brings.

    The library refuses other names when it writes, and trusts them when it reads: a long one
    overruns its buffer, and one in another Unicode form cannot be looked up.
    """
    known = plan.existing.groups if plan.existing else {}
    for group, attrs in plan.groups.items():
        for name in (*(group.split("/") if group and group not in known else ()), *attrs):
            check_name(name, f"{path}: {group}" if group else path)
    for variable, schema in plan.created.items():
        for name in (*variable.split("/"), *schema.dims, *schema.attrs):
            check_name(name, f"{path}: {variable:.300}")


def check_name(name: Any, what: str = "") -> None:
    if not isinstance(name, str) or _SURROGATE.search(name):
        rule = "a name is Unicode text"
    elif len(name.encode()) > _LONGEST:
        rule = f"it has {len(name.encode())} bytes, and the limit is {_LONGEST}"
    elif not _LEGAL.fullmatch(name):
        rule = (
            "a name starts with a letter, a digit or '_', has no '/' or control character, and "
            "does not end with a space"
        )
    elif not unicodedata.is_normalized("NFC", name):
        rule = "it must be in Unicode's NFC form; see unicodedata.normalize"
    else:
        return
    problem = f"netCDF does not allow the name {name!r:.300}: {rule}"
    raise ValueError(f"{what}: {problem}" if what else problem)
