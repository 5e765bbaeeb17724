"""The hash of an entry's inputs, which is the only difference between file versions 2 and 3.

Version 2 hashes the bytes of each array as they are. Version 3 hashes a canonical form, in which
equal values of different types are alike. Neither hashes the shape or the type, so an entry that
has the right hash must still be compared.
"""

import codecs
from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from slabio.cache.links import new_links
from slabio.cache.values import Value


def hash_of(inputs: Mapping[str, Value], version: int) -> int:
    """Hash the inputs as this version of the file format does."""
    if version == 2:
        data = {name: value.data for name, value in inputs.items()}
    else:
        # GEMSEO 7 computes the hashes of an older file from its datasets, so it sees their links.
        data = dict(zip(new_links(inputs), map(_canonical, inputs.values()), strict=True))
    digests = [_digest(name) + xxh3_64_hexdigest(data[name]) for name in sorted(data)]
    # str.encode would import the codec, and a fork during that import hangs the child.
    return xxh3_64_intdigest(codecs.utf_32_le_encode("".join(digests))[0])


def _canonical(value: Value) -> bytes:
    """Return the bytes that stand for a value in version 3."""
    array = value.array().ravel()
    if array.dtype.kind in "SU":
        items = array.tolist()
        if array.dtype.kind == "U":
            # Going through the stored bytes changes only lone surrogates, as it does in GEMSEO.
            items = [item.encode("utf-8", "surrogatepass") for item in items]
        return str([item.decode("utf-8", "surrogateescape") for item in items]).encode()
    is_complex = array.dtype.kind == "c" and array.imag.any()
    with np.errstate(all="ignore"):
        floats = (array.astype("c16") if is_complex else array.real.astype("f8")).view("f8")
        floats[floats == 0] = 0  # This turns -0.0 into 0.0.
    return floats.tobytes()


def _digest(name: str) -> str:
    return xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))
