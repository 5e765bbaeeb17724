"""Writing an index, which appears whole or not at all."""

from __future__ import annotations

import errno
import os

from slabio.engine.commit.staging import Stage
from slabio.engine.storage.probing import exists, is_folder
from slabio.engine.storage.syncing import sync_files
from slabio.file_formats import registry
from slabio.file_formats.kerchunk import FORMAT, as_json, as_parquet, is_parquet_index
from slabio.file_formats.kerchunk.contents import Contents


def check_target(path: str, exclusive: bool) -> None:
    """Raise now what would otherwise end a long scan."""
    if registry.is_url(path):
        raise ValueError("an index cannot be written to a URL; write it here, and then upload it")
    if not path.lower().endswith(FORMAT.suffixes):
        raise ValueError(f"{path}: the name of an index must end in {', '.join(FORMAT.suffixes)}")
    with Stage(path, exclusive=exclusive) as stage:
        _check_replaceable(stage.path, _is_json(path))


def _is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def _check_replaceable(path: str, is_json: bool) -> None:
    if is_json and is_folder(path):
        raise IsADirectoryError(errno.EISDIR, f"{path} is a folder; a file cannot replace it")
    is_empty = not exists(path) or (is_folder(path) and not os.listdir(path))
    if not (is_json or is_empty or is_parquet_index(path)):
        raise FileExistsError(
            errno.EEXIST, f"{path} exists and is not an index; remove it, or choose another name"
        )


def write(contents: Contents, path: str, exclusive: bool) -> None:
    with Stage(path, exclusive=exclusive) as stage:
        os.mkdir(folder := stage.new_path())
        if _is_json(path):
            keys, draft = ["index"], os.path.join(folder, "index")
            with open(draft, "x", encoding="ascii") as file:
                as_json.write(contents, file)
        else:
            keys, draft = list(as_parquet.write(contents, folder, path)), folder
        if stage.needs_sync():
            sync_files(folder, keys)
        _check_replaceable(stage.path, _is_json(path))
        stage.move(draft, stage.path)
        stage.commit()
