"""PFB files made and read byte by byte, with nothing of slabio."""

import hashlib
import json
import struct

import numpy as np

GRID = {"origin": (10.0, 20.0, 30.0), "spacing": (2.0, 4.0, 0.5)}


def pack(shape, subgrids):
    """`subgrids` are ((z, y, x) of the corner, values)."""
    data = struct.pack(">3d3i3di", *GRID["origin"], *shape[::-1], *GRID["spacing"], len(subgrids))
    for corner, values in subgrids:
        data += struct.pack(">9i", *corner[::-1], *values.shape[::-1], 0, 0, 0)
        data += values.astype(">f8").tobytes()
    return data


def pack_sparse(shape, subgrids):
    data = pack(shape, subgrids)[:64]
    for corner, values in subgrids:
        data += struct.pack(">9i", *corner[::-1], *values.shape[::-1], 0, 0, 0)
        data += struct.pack(">i", np.count_nonzero(values))
        for cell in np.argwhere(values):
            data += struct.pack(">3id", *(cell + corner)[::-1], values[tuple(cell)])
    return data


def write(path, values):
    renew(path, pack(values.shape, [((0, 0, 0), values)]))


def renew(path, data):
    """Some file systems flush a file that is overwritten, which would slow the fuzzing."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)


def unpack(data, sparse=False):
    """The values, or an exception if the bytes are no such file."""
    shape = struct.unpack_from(">3i", data, 24)[::-1]
    values, seen, at = np.zeros(shape), np.zeros(shape, bool), 64
    for _ in range(struct.unpack_from(">i", data, 60)[0]):
        i, j, k, ni, nj, nk = struct.unpack_from(">6i", data, at)
        box, at = np.s_[k : k + nk, j : j + nj, i : i + ni], at + 36
        assert seen[box].shape == (nk, nj, ni)
        seen[box] = True
        if sparse:
            count, at = struct.unpack_from(">i", data, at)[0], at + 4
            for i, j, k, value in struct.iter_unpack(">3id", data[at : at + 20 * count]):
                values[k, j, i] = value
            at += 20 * count
        else:
            values[box] = np.frombuffer(data, ">f8", nk * nj * ni, at).reshape(nk, nj, ni)
            at += 8 * nk * nj * ni
    assert at == len(data) and (sparse or seen.all())
    return values


def read(path):
    return unpack(path.read_bytes())


def expected(data):
    return json.loads((data / "parflow/expected.json").read_text())


def sha256(values):
    return hashlib.sha256(np.ascontiguousarray(values, "<f8").tobytes()).hexdigest()


def marked(values):
    """The values as a PFB file holds them: float64, with ParFlow's marker for NaN."""
    return np.where(np.isnan(values), np.finfo("f4").min, values.astype("f8"))
