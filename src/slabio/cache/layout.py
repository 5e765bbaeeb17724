"""The HDF5 file of a cache, in versions 2 and 3 of GEMSEO's layout.

An entry is the group ``/NODE/INDEX``, with the hash of its inputs and a dataset for each value.
That makes about twenty tiny datasets, so this uses h5py's low-level calls, which cost a fraction of
the high-level ones.

The hash is the only difference between the versions. Version 2 hashes the bytes of each array as
they are. Version 3 hashes a canonical form, in which equal values of different types are alike.
Neither hashes the shape or the type, so an entry that has the right hash must still be compared.
"""

import codecs
import errno
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5s, h5t
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from slabio.cache.values import (
    ARRAY,
    CSR,
    DENSE_FORMS,
    KINDS,
    SCALAR_FORMS,
    SPARSE_FORMS,
    Key,
    Record,
    Value,
    dump_json,
    from_array,
    from_csr,
    load_json,
)
from slabio.errors import FormatError

VERSIONS = (2, 3)
"""The versions of the file format that can be read and extended."""
NEW_VERSION = 2
"""The version of new files, which both GEMSEO 6 and GEMSEO 7 open."""
_INDEX = re.compile(r"[1-9][0-9]{0,17}")
# What a dataset cannot express is kept as JSON in attributes of its group. The text is split over
# several attributes, because each holds under 64 KiB.
_NOTES = b"slabio.%d"
_NOTE_BYTES = 60_000
_FUNCTION = "slabio.function"
_ONE = h5s.create_simple((1,))
_HASH_TEXT = h5t.py_create(np.dtype("S24"))
_COMPACT_BYTES = 1024
"""A dataset of up to this size is stored within its object header."""
_TRUSTED_BYTES = 1 << 20
"""A larger dataset is checked against its stored size before memory is allocated for it."""
_memory_types: dict[bytes, tuple[np.dtype[Any], Any]] = {}

Note = dict[str, Any]
"""What an HDF5 dataset cannot express: a value's ``form``, and the ``dtype`` of a string."""
_SEPARATOR = "!d$_$d!"
"""What GEMSEO puts between the output and the input in the name of a Jacobian block."""
_UNSAFE = re.compile(r"[/\0!\ud800-\udfff]|^\.$")


def path_of(key: Key) -> str:
    """Return the name by which `Cache.load` asks for a value."""
    return key if isinstance(key, str) else "/".join(key)


def _plain_link(key: Key) -> str:
    """Return the link that GEMSEO would use."""
    return key if isinstance(key, str) else _SEPARATOR.join(key)


@lru_cache(maxsize=64)
def _new_links(keys: tuple[Key, ...], existing: tuple[str, ...] = ()) -> list[str]:
    """Return a valid link for each key, different from the others and from the `existing` ones."""
    taken = {link.partition("/")[0] for link in existing}
    links = []
    for key in keys:
        link = _plain_link(key)
        if _needs_escape(key, link):
            link = _SEPARATOR.join(map(_escaped, [key] if isinstance(key, str) else key))
        while not link or link in taken:
            link += "_"
        taken.add(link)
        links.append(link)
    return links


def _needs_escape(key: Key, link: str) -> bool:
    if isinstance(key, tuple) and tuple(link.split(_SEPARATOR)) != key:
        return True
    return _UNSAFE.search(link.replace("!", "_")) is not None


def _escaped(name: str) -> str:
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)


def hash_of(inputs: Mapping[str, Value], version: int) -> int:
    """Hash the inputs as this version of the file format does."""
    if version == 2:
        data = {name: value.data for name, value in inputs.items()}
    else:
        # GEMSEO 7 computes the hashes of an older file from its datasets, so it sees their links.
        data = dict(zip(_new_links(tuple(inputs)), map(_canonical, inputs.values()), strict=True))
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


@lru_cache(maxsize=1024)
def _digest(name: str) -> str:
    return xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))


class StaleError(Exception):
    """Another program has changed the file since it was indexed."""


@contextmanager
def damage_reported(path: str, where: str = "") -> Iterator[None]:
    """Turn the many errors that HDF5 raises on a bad file into one."""
    try:
        yield
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        # Errors of the operating system pass, except those that a damaged offset causes.
        from_system = getattr(error, "errno", None) not in (None, errno.EINVAL, errno.EOVERFLOW)
        if from_system or isinstance(error, FormatError | TimeoutError):
            raise
        if where:
            raise FormatError(
                f"{path}: {where} is damaged ({error}); restore the file from a copy, "
                "or delete that group with h5py"
            ) from error
        raise FormatError(
            f"{path} is damaged or is not HDF5 ({error}); restore it from a copy, "
            "or use another path"
        ) from error


def node_path(node: object) -> str:
    """Return the name of a node in its one canonical form."""
    if not isinstance(node, str):
        raise TypeError(f"node must be a string, not {node!r}")
    parts = [part for part in node.split("/") if part not in ("", ".")]
    if not parts or re.search(r"[\0\ud800-\udfff]", node):
        raise ValueError(f"{node!r} cannot name a node; give a group's path such as 'wing/aero'")
    return "/".join(parts)


def is_inside_entry(inner: str, outer: str) -> bool:
    """Tell whether the node `inner` lies where `outer` would put an entry."""
    below = inner.removeprefix(outer + "/")
    return below != inner and bool(_INDEX.fullmatch(below.partition("/")[0]))


def clash(path: str, inner: str, outer: str) -> ValueError:
    """Return the error for a node that lies where another node numbers its entries."""
    return ValueError(
        f"{path}: {outer!r} and {inner!r} cannot both be nodes, because a node numbers its "
        "entries; choose another name"
    )


def version_of(file: h5py.File) -> int | None:
    version = file.attrs.get("version")
    return int(version) if isinstance(version, np.integer) else None


def refuse_newer(path: str, file: h5py.File) -> None:
    version = version_of(file)
    if version is not None and version > VERSIONS[-1]:
        raise FormatError(
            f"{path} is a cache of version {version}, newer than version {VERSIONS[-1]}, which "
            "slabio reads; open it with the program that wrote it, or use another path"
        )


def checked_version(path: str, file: h5py.File) -> int:
    """Return the version to use for a file, or refuse the file as too old or too new."""
    with damage_reported(path):
        refuse_newer(path, file)
        version, is_empty = version_of(file), not len(file)
    if version is not None and version in VERSIONS:
        return version
    if not is_empty:
        found = "has no version attribute" if version is None else f"has version {version}"
        raise FormatError(
            f"{path} {found}, so it is no cache of version 2 or 3; if it is an older cache, "
            "convert it with slabio.Cache.upgrade(path)"
        )
    return NEW_VERSION


def set_version(file: h5py.File) -> None:
    """Give a new or upgraded file its version. One that has a supported version keeps it."""
    if version_of(file) not in VERSIONS:
        file.attrs["version"] = NEW_VERSION


def find_nodes(file: h5py.File) -> dict[str, list[int]]:
    """Return the indices of the entries of every node."""
    nodes, seen, groups = {}, {file["/"].id}, [("", file["/"].id)]
    while groups:
        name, group = groups.pop()
        indices = []
        for link in _links(group):
            if _INDEX.fullmatch(link) and _is_entry(group, link):
                indices.append(int(link))
                continue
            if group.links.get_info(link.encode()).type != h5l.TYPE_HARD:
                continue
            child = h5o.open(group, link.encode())
            if isinstance(child, h5g.GroupID) and child not in seen:
                seen.add(child)
                groups.append((f"{name}/{link}".lstrip("/"), child))
        if indices and name:
            nodes[name] = sorted(indices)
    return dict(sorted(nodes.items()))


def read_hashes(path: str, file: h5py.File, node: str) -> list[tuple[int, int]]:
    """Return the index and the hash of each entry of a node."""
    group = _open_node(path, file, node)
    with damage_reported(path):
        indices = [] if group is None else _indices(group)
    hashes = []
    for index in indices:
        try:
            hashes.append((index, _read_hash(group, index)))
        except Exception:
            with damage_reported(path, f"/{node}/{index}"):
                inner = h5o.open(group, b"%d" % index)
                if _is_entry(group, str(index)) or not _links(inner):
                    raise
            raise clash(path, f"{node}/{index}", node) from None
    return hashes


def read_entry(
    path: str, file: h5py.File, node: str, index: int, parts: tuple[str, ...], only: str | None
) -> Record:
    """Read those of an entry's inputs, outputs and Jacobian that `parts` names, or `only` one."""
    where = f"/{node}/{index}"
    with damage_reported(path, where):
        entry = h5g.open(file.id, where.encode())
        record = Record(
            *(
                _read_part(h5g.open(entry, part.encode()), part == "jacobian", only)
                if part in parts and entry.links.exists(part.encode())
                else {}
                for part in Record._fields
            )
        )
        # GEMSEO writes the hash first, so that is all it leaves when it fails or is killed.
        if (
            "inputs" in parts
            and not (record.inputs or only)
            and _read_hash(entry) != hash_of({}, NEW_VERSION)
        ):
            raise ValueError("it has no inputs")
        return record


class NodeWriter:
    """Writes entries into the group of a node, which it creates if need be.

    A study holds most inputs constant. So an input that equals the last one written under its name
    becomes a hard link to that dataset, which takes an eighth of the time, and no space.
    """

    def __init__(self, file: h5py.File, node: str) -> None:
        self._group = file.id
        for name in node.split("/"):
            self._group, _ = _require_group(self._group, name.encode())
        self._last_inputs: dict[str, tuple[Value, Any, Note]] = {}

    def write(self, index: int, digest: int, record: Record) -> None:
        """Write an entry, or add what the entry in the file lacks."""
        entry, is_new = _require_group(self._group, b"%d" % index)
        if is_new:
            _write_hash(entry, digest)
        elif not entry.links.exists(b"hash") or _read_hash(entry) != digest:
            raise StaleError
        for part, values in zip(Record._fields, record, strict=True):
            if values or part == "inputs":
                self._write_part(entry, part, values)

    def _write_part(self, entry: Any, part: str, values: Any) -> None:
        """Write the values that the group of an entry's inputs, outputs or Jacobian lacks."""
        group, is_new = _require_group(entry, part.encode())
        notes, links, missing = {}, tuple[str, ...](), tuple(values)
        if not is_new:
            notes, links = _read_notes(group), tuple(link for link, _ in _datasets(group))
            present = {_key(link, notes.get(link, {}), part == "jacobian") for link in links}
            missing = tuple(key for key in values if key not in present)
        written, added = self._last_inputs if part == "inputs" else {}, {}
        for key, link in zip(missing, _new_links(missing, links), strict=True):
            if link in written and written[link][0] == values[key]:
                h5o.link(written[link][1], group, link.encode(), _link_properties(link.isascii()))
            else:
                written[link] = values[key], *_write_value(group, link.encode(), values[key])
            if note := written[link][2] | ({} if link == _plain_link(key) else {"name": key}):
                added[link] = note
        if added:
            _write_notes(group, notes | added)


def read_function(file: h5py.File, node: str) -> str | None:
    """Return the name of the function whose results a node holds, if it is recorded."""
    text = file[node].attrs.get(_FUNCTION) if node in file else None
    return None if text is None else str(text.decode())


def write_function(file: h5py.File, node: str, function: str) -> None:
    """Record the function of a node, if the node is in the file and has none yet."""
    if node in file and _FUNCTION not in file[node].attrs:
        file[node].attrs[_FUNCTION] = np.bytes_(function.encode())


def delete_function(file: h5py.File, node: str) -> None:
    file[node].attrs.pop(_FUNCTION, None)


def delete_entries(file: h5py.File, node: str) -> None:
    """Delete the entries of a node, but not the nodes nested in it."""
    if node not in file:
        return
    group = file[node]
    delete_function(file, node)
    for index in _indices(group.id):
        del group[str(index)]
    while node and not len(file[node]) and not file[node].attrs:
        del file[node]
        node = node.rpartition("/")[0]


def rehash(path: str, file: h5py.File, node: str, index: int) -> None:
    """Compute an entry's hash anew from its inputs, for an upgrade to version 2."""
    with damage_reported(path, f"/{node}/{index}"):
        entry = file[f"{node}/{index}"]
        digest = hash_of(_read_part(entry["inputs"].id, False), NEW_VERSION)
    if "hash" in entry:
        del entry["hash"]
    _write_hash(entry.id, digest)


def _open_node(path: str, file: h5py.File, node: str) -> Any:
    """Return the low-level group of a node, or None if it does not exist."""
    group, outer = file.id, ""
    for name in node.split("/"):
        with damage_reported(path):
            numbered = outer and _INDEX.fullmatch(name)
            taken = numbered and any(_is_entry(group, str(index)) for index in _indices(group))
            exists = group.links.exists(name.encode())
            group = h5o.open(group, name.encode()) if exists else None
        if taken:
            raise clash(path, node, outer)
        if group is None:
            return None
        outer = f"{outer}/{name}".lstrip("/")
        if not isinstance(group, h5g.GroupID):
            raise ValueError(f"{path}: {outer!r} is not a group; choose another node")
    return group


def _links(group: Any, order: int = h5py.h5.INDEX_NAME) -> list[str]:
    links: list[bytes] = []
    group.links.iterate(links.append, idx_type=order)
    return [link.decode() for link in links]


def _indices(group: Any) -> list[int]:
    return sorted(int(link) for link in _links(group) if _INDEX.fullmatch(link))


def _is_entry(group: Any, link: str) -> bool:
    child = h5o.open(group, link.encode())
    return isinstance(child, h5g.GroupID) and any(map(child.links.exists, (b"hash", b"inputs")))


def _require_group(parent: Any, link: bytes) -> tuple[Any, bool]:
    """Open or create a group; return it, and whether it was created."""
    if parent.links.exists(link):
        return h5g.open(parent, link), False
    return h5g.create(parent, link, lcpl=_link_properties(False), gcpl=_ordered_group()), True


@cache
def _ordered_group() -> Any:
    # Tracking keeps names in the order given, and selects the group storage whose cost of
    # adding a link does not grow with the group.
    properties = h5p.create(h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)
    properties.set_link_creation_order(h5p.CRT_ORDER_TRACKED)
    return properties


def _read_hash(group: Any, index: int | None = None) -> int:
    dataset = h5d.open(group, b"hash" if index is None else b"%d/hash" % index)
    text = np.zeros(1, "S24")
    # With the size of the buffer given, HDF5 refuses a dataset of any other size.
    dataset.read(_ONE, h5s.ALL, text, _HASH_TEXT)
    if not text[0].isdigit() or int(text[0]) >> 64:
        raise ValueError(f"its hash is {bytes(text[0])!r}")
    return int(text[0])


def _write_hash(entry: Any, digest: int) -> None:
    _write_array(entry, b"hash", np.array([b"%d" % digest]))


def _read_part(group: Any, paired: bool, only: str | None = None) -> dict[Any, Value]:
    """Read an entry's inputs, outputs or Jacobian. The last is `paired`: its keys are pairs."""
    notes = _read_notes(group)
    values = {}
    for link, dataset in _datasets(group):
        key = _key(link, note := notes.get(link, {}), paired)
        if only in (None, path_of(key)):
            values[key] = _read_value(dataset, note)
    return values


def _key(link: str, note: Note, paired: bool) -> Key:
    if not paired:
        return str(note.get("name", link))
    output, name = note.get("name", link.split(_SEPARATOR, 1))
    return str(output), str(name)


def _datasets(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    tracked = group.get_create_plist().get_link_creation_order()
    for link in _links(group, h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME):
        child = h5o.open(group, link.encode())
        if isinstance(child, h5g.GroupID):
            # GEMSEO writes a name with a slash as nested groups.
            yield from _datasets(child, f"{prefix}{link}/")
        else:
            yield prefix + link, child


def _note_names(group: Any) -> list[bytes]:
    names = (_NOTES % number for number in itertools.count())
    return list(itertools.takewhile(lambda name: h5a.exists(group, name), names))


def _read_notes(group: Any) -> dict[str, Note]:
    text = b""
    for name in _note_names(group):
        attribute = h5a.open(group, name)
        piece = np.zeros(attribute.shape, f"S{min(attribute.get_type().get_size(), _NOTE_BYTES)}")
        attribute.read(piece)
        text += piece.item()
    return load_json(text) if text else {}


def _write_notes(group: Any, notes: dict[str, Note]) -> None:
    for name in _note_names(group):
        h5a.delete(group, name)
    text = dump_json(notes)
    for number, start in enumerate(range(0, len(text), _NOTE_BYTES)):
        piece = np.array([text[start : start + _NOTE_BYTES]])
        stored = h5t.py_create(piece.dtype)
        h5a.create(group, _NOTES % number, stored, _ONE).write(piece, stored)


def _write_value(group: Any, link: bytes, value: Value) -> tuple[Any, Note]:
    """Create a dataset in a low-level group; return it, and the note that reading it back needs."""
    if value.form in SPARSE_FORMS:
        nonzeros, indices, indptr = value.csr()
        dataset = h5py.Dataset(_write_array(group, link, nonzeros, large_attributes=True))
        dataset.attrs.update(indices=indices, indptr=indptr, shape=value.shape, sparse=True)
        return dataset.id, {} if value.form == CSR else {"form": value.form}
    note = {} if value.form == ARRAY else {"form": value.form}
    array = value.array()
    if array.dtype.kind in "SU":
        if array.dtype.kind == "U":
            array = _encode_text(array)
        if value.dtype != f"<U{array.itemsize}":
            note["dtype"] = value.dtype
    return _write_array(group, link, array), note


def _read_value(dataset: Any, note: Note) -> Value:
    """Read a low-level dataset, or raise `ValueError` if it is no value."""
    array, data = _read_array(dataset)
    if h5a.exists(dataset, b"sparse") and (attrs := h5py.Dataset(dataset).attrs)["sparse"]:
        form = note.get("form", CSR)
        if form not in SPARSE_FORMS:
            raise ValueError(f"{form!r} is no kind of sparse matrix")
        indices, indptr, shape = (
            np.asarray(attrs[name]).astype(np.int64, casting="same_kind")
            for name in ("indices", "indptr", "shape")
        )
        return from_csr(array, indices, indptr, tuple(shape.tolist()), form)
    form = note.get("form", ARRAY if array.ndim else "0-d")
    if form not in DENSE_FORMS or (form in SCALAR_FORMS and array.size != 1):
        raise ValueError(f"an array of shape {array.shape} is marked as {form!r}")
    if array.dtype.kind == "S":
        return from_array(_decode_text(array, note.get("dtype")), form)
    return from_array(array, form, data)


def _write_array(
    group: Any, link: bytes, array: NDArray[Any], *, large_attributes: bool = False
) -> Any:
    stored, space = _file_type(array.dtype.str, bool(array.dtype.metadata)), _space(array.shape)
    properties = _properties(0 < array.nbytes <= _COMPACT_BYTES, large_attributes)
    dataset = h5d.create(group, link, stored, space, properties, _link_properties(link.isascii()))
    dataset.write(h5s.ALL, h5s.ALL, array, stored)
    return dataset


def _read_array(dataset: Any) -> tuple[NDArray[Any], bytearray]:
    """Return the values of a dataset, and the buffer that they lie in."""
    dtype, memory_type = _memory_type(dataset.get_type())
    shape = dataset.get_space().get_simple_extent_dims()
    if shape is None:
        raise ValueError("a dataset has no shape")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > _TRUSTED_BYTES:
        # No filter in common use shrinks data more than zstd's 32,768 times.
        ratio = 1 << 15 if dataset.get_create_plist().get_nfilters() else 1
        stored = min(dataset.get_storage_size(), h5py.h5i.get_file_id(dataset).get_filesize())
        if nbytes > stored * ratio:
            raise ValueError(f"a dataset of shape {shape} has only {stored} bytes")
    array = np.ndarray(shape, dtype, data := bytearray(nbytes))
    dataset.read(h5s.ALL, h5s.ALL, array, memory_type)
    return array, data


@cache
def _link_properties(is_ascii: bool) -> Any:
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_ASCII if is_ascii else h5t.CSET_UTF8)
    return properties


def _encode_text(array: NDArray[Any]) -> NDArray[Any]:
    # GEMSEO takes the width of the text type from that of the bytes, and hashes by it.
    width = array.itemsize // 4
    items = [text.encode("utf-8", "surrogatepass") for text in array.ravel().tolist()]
    if all(item.isascii() for item in items):
        dtype = np.dtype(f"S{width}")
    else:
        dtype = h5py.string_dtype("utf-8", max(width, *map(len, items)))
    return np.array(items, dtype).reshape(array.shape)


def _decode_text(array: NDArray[Any], noted: str | None) -> NDArray[Any]:
    dtype = np.dtype(noted or f"<U{array.itemsize}")
    if dtype.kind == "S":
        return array
    if dtype.kind != "U" or dtype.itemsize > 4 * array.itemsize:
        raise ValueError(f"text of {array.itemsize} bytes is marked as {dtype}")
    items = [item.decode("utf-8", "surrogatepass") for item in array.ravel().tolist()]
    return np.array(items, dtype).reshape(array.shape)


def _memory_type(stored: Any) -> tuple[np.dtype[Any], Any]:
    key = stored.encode()
    if key not in _memory_types:
        dtype = stored.dtype
        if dtype.kind not in KINDS:
            raise ValueError(f"a dataset has the type {dtype}, which a cache does not use")
        _memory_types[key] = dtype, h5t.py_create(dtype)
    return _memory_types[key]


@lru_cache(maxsize=64)
def _file_type(code: str, utf8: bool) -> Any:
    dtype = np.dtype(code)
    return h5t.py_create(h5py.string_dtype("utf-8", dtype.itemsize) if utf8 else dtype)


@lru_cache(maxsize=64)
def _space(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape)


@cache
def _properties(compact: bool, large_attributes: bool) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if compact:
        properties.set_layout(h5d.COMPACT)
    if large_attributes:
        # Tracking the order selects the attribute storage that has no 64 KiB limit.
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    return properties
