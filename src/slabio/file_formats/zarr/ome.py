"""What OME-Zarr images demand of the store that holds them.

The metadata of an image names a version of the OME-NGFF specification, and each version is tied
to one version of Zarr and one separator between chunk numbers. Viewers refuse any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from slabio.schema import Attrs


class Demands(NamedTuple):
    """The Zarr version and the chunk key separator that an image requires."""

    zarr_format: int
    separator: str


_BY_VERSION = {"0.1": Demands(2, ".")} | dict.fromkeys(("0.2", "0.3", "0.4"), Demands(2, "/"))


def demands_of(groups: Iterable[Attrs]) -> Demands | None:
    """Return the demands of the first image among groups with these attributes, if there is one."""
    for attrs in groups:
        # From version 0.5 on, the metadata lies under one key.
        if isinstance(ome := attrs.get("ome"), Mapping) and "version" in ome:
            return Demands(3, "/")
        images = attrs.get("multiscales")
        for image in images if isinstance(images, list) else ():
            if isinstance(image, Mapping) and "datasets" in image:
                # Version 0.4 may go unnamed, but it describes its axes.
                version = str(image.get("version", "0.4" if "axes" in image else None))
                if version in _BY_VERSION:
                    return _BY_VERSION[version]
    return None


def with_levels(attrs: Attrs, exists: Callable[[str], bool]) -> Attrs:
    """Return a group's attributes with only those pyramid levels whose paths `exists` finds.

    A pyramid that is left with no level is dropped.
    """
    if isinstance(ome := attrs.get("ome"), Mapping):
        return {**attrs, "ome": with_levels(ome, exists)}
    if not isinstance(images := attrs.get("multiscales"), list):
        return attrs
    kept = []
    for image in images:
        levels = image.get("datasets") if isinstance(image, Mapping) else None
        if not isinstance(levels, list) or not all(isinstance(one, Mapping) for one in levels):
            return attrs
        if levels := [level for level in levels if exists(str(level.get("path")))]:
            kept.append({**image, "datasets": levels})
    others = {key: value for key, value in attrs.items() if key != "multiscales"}
    return {**attrs, "multiscales": kept} if kept else others
