"""Editing the metadata of a Zarr store, and the consolidated metadata that lists it.

A renamed array is first built under its new name in the stage's hidden folder, from hard links to
its chunks. So the commit is a list of renames like that of any save, and no chunk is read.
"""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Mapping

from slabio.engine.storage.files import exists, sync_path, sync_paths
from slabio.file_formats.edits import Edit, check_deletions
from slabio.file_formats.zarr.definition import check_name
from slabio.file_formats.zarr.metadata import DIMENSIONS, FILL, describe, marker_to_json, to_json
from slabio.file_formats.zarr.nodes import DOCUMENTS, Hierarchy, Json, Node, encoded, join, parents
from slabio.file_formats.zarr.stages import FolderStage, StoreStage, not_an_array
from slabio.schema import Attrs
from slabio.structs import replace

_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)


def apply(stage: StoreStage, edit: Edit, *, is_bare: bool) -> None:
    """`is_bare` says that the path is an array, whatever name the edit has for it."""
    tree, edited = Hierarchy(stage.store), dict[str, Node]()
    for name in {*edit.attrs, *edit.dims, *edit.names}:
        key = stage.prefix if is_bare else join(stage.prefix, name)
        node = tree.get(key)
        if node is None:
            raise ValueError(f"{stage.store.name(key)} has no metadata of its own to edit")
        node = _with_attrs(stage, key, node, edit.attrs.get(name, {}))
        edited[key] = _with_dims(node, edit.dims[name]) if name in edit.dims else node
    names = {
        join(stage.prefix, old): new and join(stage.prefix, new) for old, new in edit.names.items()
    }
    documents = tree.documents(edited, names)
    if not names:
        stage.publish(documents)
    elif isinstance(stage, FolderStage):
        _check_names(stage, tree, names)
        _publish_with_new_names(stage, documents, edited, names)
    else:
        raise ValueError(
            f"{stage.path} is in a store that cannot rename or remove an array in one step, so "
            "only attributes can be edited there; make a copy with slabio.convert"
        )


def _with_attrs(stage: StoreStage, key: str, node: Node, changes: Attrs) -> Node:
    what, given = stage.store.name(key), {k: v for k, v in changes.items() if v is not None}
    if node.is_array and FILL in changes:
        if node.version == 2 or describe(stage.store, key, node).schema.dtype.kind not in "iuf":
            raise ValueError(
                f"{what}: here {FILL} is also the value of every chunk that is not stored, so it "
                "cannot change; set missing_value"
            )
        given |= {FILL: marker_to_json(given[FILL])} if FILL in given else {}
    check_deletions(changes, [name for name in node.attrs if name != DIMENSIONS], what)
    kept = {k: v for k, v in node.attrs.items() if k in given or k not in changes}
    return replace(node, attrs=kept | to_json(given, what))


def _with_dims(node: Node, dims: tuple[str, ...]) -> Node:
    if DIMENSIONS in node.attrs:
        node = replace(node, attrs=node.attrs | {DIMENSIONS: list(dims)})
    if named := node.document.get("dimension_names"):
        pairs = zip(named, dims, strict=True)
        node = node.with_fields(dimension_names=[old and new for old, new in pairs])
    return node


def _check_names(stage: FolderStage, tree: Hierarchy, names: Mapping[str, str | None]) -> None:
    for old, new in names.items():
        stage.check_target(stage.store.name(old))
        for group in filter(None, map(tree.get, parents(old))):
            keys = {key.lower() for key in (*group.attrs, *group.document)}
            if keys & {"_nczarr_group", "multiscales", "ome"}:
                raise ValueError(
                    f"{stage.path} is an NCZarr or OME-Zarr store, whose own list of arrays would "
                    "become wrong; only its attributes can be edited"
                )
        if new is not None:
            check_name(new, tree.version or 3, stage.path)
            if new not in names and exists(path := stage.store.name(new)):
                raise not_an_array(path)


def _publish_with_new_names(
    stage: FolderStage,
    documents: dict[str, Json],
    edited: Mapping[str, Node],
    names: Mapping[str, str | None],
) -> None:
    """Have the commit add the new names, then write the documents, and then remove the old ones."""
    for old, new in names.items():
        if new is None:
            continue
        shutil.copytree(stage.store.name(old), draft := stage.new_path(), copy_function=_link)
        for leaf in edited[old].documents(""):
            with open(path := os.path.join(draft, leaf), "wb") as file:
                file.write(encoded(documents.pop(join(new, leaf))).data)
            sync_path(path)
        sync_paths(draft, [folder for folder, _, _ in os.walk(draft)])
        stage.move(draft, stage.store.name(new))
    stage.publish(documents)
    for old in sorted(names.keys() - names.values()):
        stage.move(None, stage.store.name(old))


def _link(source: str, target: str) -> None:
    """Link a chunk. Documents are copied, and so is everything where links are not to be had."""
    if os.path.basename(source) not in DOCUMENTS:
        try:
            return os.link(os.path.realpath(source), target)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
    shutil.copy2(source, target)
    sync_path(target)
