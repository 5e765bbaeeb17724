"""Attaching dimension scales to many datasets at once.

A dataset lists its scales in ``DIMENSION_LIST``, and a scale its datasets in ``REFERENCE_LIST``.
HDF5's own call rewrites the second list for every dataset, which takes quadratic time, and it
refuses a dataset that has an attribute named ``CLASS``.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from slabio.file_formats.hdf5.attributes import create_attr

_SCALES = h5py.vlen_dtype(h5py.ref_dtype)
_USERS = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.int32)], align=True)


def attach_scales(uses: Iterable[tuple[h5py.Dataset, Sequence[h5py.Dataset | None]]]) -> None:
    """Give datasets that have no scales yet a scale, or None, for each of their axes."""
    users: dict[h5py.Dataset, list[tuple[Any, int]]] = {}
    references: dict[h5py.Dataset, Any] = {}
    for dataset, scales in uses:
        if all(scale is None for scale in scales):
            continue
        listed = np.empty(len(scales), _SCALES)
        for axis, scale in enumerate(scales):
            listed[axis] = np.empty(0, h5py.ref_dtype)
            if scale is not None:
                if scale not in users:
                    references[scale] = np.array([scale.ref], h5py.ref_dtype)
                listed[axis] = references[scale]
                users.setdefault(scale, []).append((dataset.ref, axis))
        create_attr(dataset, "DIMENSION_LIST", listed)
    for scale, added in users.items():
        known = [tuple(user) for user in scale.attrs.get("REFERENCE_LIST", ())]
        scale.attrs["REFERENCE_LIST"] = np.array(known + added, _USERS)
