"""`DistArray`: an array that is distributed over ranks, with its labels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from slabio.cf.missing import MISSING
from slabio.engine.source import allocate
from slabio.errors import require
from slabio.geometry.grid import Grid, common_part, edges_of, outer_of
from slabio.geometry.index import Array, Box, Shape, cells_of, view
from slabio.geometry.partition import Partition, parse_split
from slabio.labels import Labels, as_block, gives_range, make_labels
from slabio.loading.digest import digest, summary
from slabio.parallel.comm import Comm, Team, team_of
from slabio.parallel.exchange import Streams, transfer
from slabio.parallel.scratch import Scratch
from slabio.schema import Coordinate
from slabio.structs import replace
from slabio.tensors import as_dndarray, as_tensor

if TYPE_CHECKING:
    from slabio.views.display import Summary

Split: TypeAlias = int | str | Sequence[int | str] | None
_SAMPLED_CELLS = 2**14


class DistArray:
    """An array of which each rank holds one slab. It carries data and has no arithmetic.

    Made by `load`, `from_local`, `distribute` and `Layout.wrap`. Its attributes need no
    communication.

    Examples
    --------
    >>> a = slabio.distribute(np.arange(6).reshape(2, 3), split="x", dims=("y", "x"))
    >>> a.shape, a.split, a.region
    ((2, 3), 1, (slice(0, 2, None), slice(0, 3, None)))
    """

    __module__ = "slabio"

    def __init__(self, local: Array, partition: Partition, labels: Labels, comm: Comm) -> None:
        self._local, self._partition, self._labels, self._comm = local, partition, labels, comm
        self._first_sample = self._sample()

    def _sample(self) -> int | None:
        """Return a digest of some cells, if they were read with a valid range, and else None."""
        if not (self._labels.is_as_read and gives_range(self._labels.attrs)):
            return None
        values = np.asarray(self._local)
        return digest(values.flat[:: values.size // _SAMPLED_CELLS | 1])

    def _is_as_read(self) -> bool:
        """Tell whether the slab is as its file had it, as far as a valid range cares."""
        return self._labels.is_as_read and self._sample() == self._first_sample

    @property
    def local(self) -> Array:
        """This rank's slab, which may be changed in place.

        It is in C order, unless it is a view of the block that `Layout.wrap` was given. Integers
        are a masked array on the ranks whose slabs have missing cells.
        """
        return self._local

    @local.setter
    def local(self, block: Array) -> None:
        # ``a.local *= 2`` ends by assigning the same array back, which must be allowed.
        if block is not self._local:
            raise AttributeError(
                "local cannot be replaced; use with_local, or assign to local[...]"
            )

    @property
    def region(self) -> Box:
        """The slices of the global array that `local` covers."""
        return self._partition.box(self._comm.rank)

    @property
    def regions(self) -> tuple[Box, ...]:
        """The `region` of every rank."""
        return tuple(map(self._partition.box, range(self._comm.size)))

    @property
    def shape(self) -> Shape:
        """The shape of the global array."""
        return self._partition.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a cell."""
        return self._local.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def split(self) -> int | tuple[int, ...] | None:
        """The split axis, the axes of a process grid, or None if each rank has it all."""
        axes = self._partition.axes
        return axes if len(axes) > 1 else axes[0] if axes else None

    @property
    def comm(self) -> Comm:
        """The communicator over whose ranks the array is distributed."""
        return self._comm

    @property
    def is_balanced(self) -> bool:
        """Whether the slabs are those that `balance` would give."""
        return self._partition.is_balanced

    @property
    def name(self) -> str | None:
        """The variable's name, if it has one."""
        return self._labels.name

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes. Axes without a name are ``dim_0``, ``dim_1``, ..."""
        return self._labels.dims

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes, as a dict that may be changed."""
        return self._labels.attrs

    @property
    def coords(self) -> Mapping[str, Coordinate]:
        """The coordinates of the global array, by name."""
        return self._labels.coords

    @property
    def split_coords(self) -> Mapping[str, DistArray]:
        """The coordinates that no rank holds whole, by name. `coords` has the others."""
        return self._labels.split_coords

    def _shown(self) -> tuple[Summary, str, list[Summary]]:
        """Return what a ``repr`` shows: the array, its split, and its coordinates."""
        from slabio.views.display import Summary

        region = ", ".join(f"{part.start}:{part.stop}" for part in self.region)
        note = f"split={self.split}; rank {self._comm.rank} of {self._comm.size} holds [{region}]"
        coords = [Summary.of_values(n, c.dims, c.values, c.attrs) for n, c in self.coords.items()]
        coords += [
            Summary(n, c.dims, c.shape, c.dtype, c.attrs) for n, c in self.split_coords.items()
        ]
        return Summary(self.name or "", self.dims, self.shape, self.dtype, self.attrs), note, coords

    def __repr__(self) -> str:
        own, note, coords = self._shown()
        head = f"<DistArray{f' {self.name!r}' if self.name else ''} {own.signature}, {note}>"
        return "\n  ".join([head, *map(str, coords)])

    def _repr_html_(self) -> str:
        from slabio.views.display import as_html

        own, note, coords = self._shown()
        return as_html("slabio.DistArray", note, {"Data": [own], "Coordinates": coords}, {})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("a DistArray is spread over ranks; use .local for the slab, or .gather()")

    def gather(self, root: int | None = None) -> Array | None:
        """Return the global array as a new NumPy array. Collective.

        With `root`, only that rank gets the array, and the others get None.

        Examples
        --------
        >>> slabio.from_local(np.arange(3)).gather()
        array([0, 1, 2])
        """
        team = team_of(self._comm)

        def receivers() -> Sequence[int]:
            if root is not None and not 0 <= operator.index(root) < team.size:
                raise ValueError(f"root={root} is not one of the {team.size} ranks")
            return range(team.size) if root is None else [root]

        ranks = team.agree(receivers)
        everything = tuple(slice(0, n) for n in self.shape)
        return self._moved(team, dict.fromkeys(ranks, everything), root=root)

    def resplit(self, split: Split) -> DistArray:
        """Return the array split evenly along other axes. Collective.

        Examples
        --------
        >>> slabio.from_local(np.eye(2), split=0).resplit(1).split
        1
        """
        team = team_of(self._comm)
        return self._spread(lambda: team.balanced(self.shape, parse_split(split, self.dims)))

    def balance(self) -> DistArray:
        """Return the array with slabs that are as equal in size as possible. Collective."""
        return self.resplit(self._partition.axes)

    def redistribute(self, counts: Sequence[int]) -> DistArray:
        """Return the array with ``counts[r]`` cells of the split axis on rank ``r``. Collective."""

        def partition() -> Partition:
            if not isinstance(axis := self.split, int):
                raise ValueError(f"redistribute needs one split axis, not split={axis}")
            sizes = [operator.index(count) for count in counts]
            if len(sizes) != self._comm.size or min(sizes) < 0 or sum(sizes) != self.shape[axis]:
                raise ValueError(
                    f"counts must share {self.shape[axis]} cells among {self._comm.size} ranks, "
                    f"which {sizes} does not"
                )
            edges = list(self._partition.grid.edges)
            edges[axis] = edges_of(sizes)
            return Partition(Grid(self.shape, tuple(edges)), (axis,))

        return self._spread(partition)

    def with_local(
        self, block: Any, *, name: str | None = None, attrs: Mapping[str, Any] | None = None
    ) -> DistArray:
        """Return an array with the same slabs and labels, and new values of any type. Collective.

        Parameters
        ----------
        block
            This rank's new slab.
        name
            Another name for the result.
        attrs
            Attributes to lay over the old ones, such as new ``units``.

        Examples
        --------
        >>> mm = slabio.from_local(np.array([25.4, 50.8]), name="rain", attrs={"units": "mm"})
        >>> inches = mm.with_local(mm.local / 25.4, attrs={"units": "in"})
        >>> inches.gather(), inches.attrs
        (array([1., 2.]), {'units': 'in'})
        """

        def check() -> DistArray:
            local = as_block(block, contiguous=True)
            if local.shape != self._local.shape:
                raise ValueError(
                    f"the block has shape {local.shape}, not the slab's {self._local.shape}"
                )
            labels = make_labels(self.shape, self._labels, name, attrs=attrs)
            return DistArray(local, self._partition, replace(labels, is_as_read=False), self._comm)

        team = team_of(self._comm)
        array = team.agree(check)
        team.same(lambda: {"the type": array.dtype, "name": name})
        return array

    def to_torch(self, device: Any = None) -> Any:
        """Return the slab as a PyTorch tensor, which on the CPU shares its memory.

        Missing integers are an error, since a tensor has no mask. Not collective.
        """
        return as_tensor(self._local, device, self.name or "the array")

    def to_xarray(self) -> Any:
        """Return the slab as a labelled `xarray.DataArray` that shares its memory.

        Integers with missing cells are copied into floats with NaN. Not collective.
        """
        region = dict(zip(self.dims, self.region, strict=True))
        coords = {
            name: (coord.dims, view(coord.values, [region[dim] for dim in coord.dims]), coord.attrs)
            for name, coord in self.coords.items()
        }
        for name, split in self.split_coords.items():
            if split.region == tuple(region[dim] for dim in split.dims):
                coords[name] = (split.dims, split.local, split.attrs)
        values, attrs, encoding = self._local, dict(self.attrs), {}
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.promote_types(self.dtype, np.float32)), np.nan)
            encoding = {key: attrs.pop(key) for key in MISSING if key in attrs}
        array = require("xarray", "xarray").DataArray(values, coords, self.dims, self.name, attrs)
        array.encoding = encoding
        return array

    def to_heat(self, device: Any = None) -> Any:
        """Return the global array as a Heat array. On the CPU the slabs are not copied.

        The call is collective if cells must move, as for a process grid.
        """
        if isinstance(split := self.split, tuple):
            return self.resplit(split[0]).to_heat(device)
        if self._partition.ranks is not None:  # Heat's blocks lie in the order of the ranks.
            return self.balance().to_heat(device)
        what = self.name or "the array"
        return as_dndarray(
            self._local, self.shape, split, self.is_balanced, self._comm, device, what
        )

    def _spread(self, make: Callable[[], Partition]) -> DistArray:
        """Return the array redistributed to the partition that `make` returns. Collective."""
        team = team_of(self._comm)
        partition = team.agree(make)
        boxes = {rank: partition.box(rank) for rank in range(team.size)}
        local = self._moved(team, boxes, split=partition.axes, counts=partition.grid.edges)
        assert local is not None
        is_changed = team.most(lambda: not self._is_as_read())
        labels = replace(self._labels.copy(), is_as_read=not is_changed)
        return DistArray(local, partition, labels, self._comm)

    def _moved(self, team: Team, boxes: Mapping[int, Box], **arguments: Any) -> Array | None:
        """Give each rank in `boxes` the cells of its box, and the others None. Collective.

        `arguments` are the caller's, and are checked to be equal on all ranks.
        """
        with team.together():
            facts: dict[str, Any] = {
                "shape": self.shape,
                "type": self.dtype,
                "slabs": self._partition.grid.edges,
            }
            facts["the order of the slabs"] = self._partition.ranks
            team.same(lambda: {key: summary(value) for key, value in (facts | arguments).items()})
            mine = boxes.get(team.rank)
            values = self._exchanged(team, np.asarray(self._local), boxes, mine)
            if self.dtype.kind in "iu" and team.most(lambda: np.ma.is_masked(self._local)):
                mask = self._exchanged(team, np.ma.getmaskarray(self._local), boxes, mine)
                if mask is not None and mask.any():
                    return np.ma.MaskedArray(values, mask)
            return values

    def _exchanged(
        self, team: Team, local: Array, boxes: Mapping[int, Box], mine: Box | None
    ) -> Array | None:
        """Send the cells of `local`, the slab or its mask, and return those of `mine`."""
        result = None

        def plan() -> tuple[Streams, Streams]:
            nonlocal result
            incoming: dict[int, list[Array]] = {}
            if mine is not None:
                result = allocate(tuple(part.stop - part.start for part in mine), local.dtype)
                if not self._partition.axes:
                    result[...] = view(local, mine)
                    return {}, {}
                holders = self._partition.holders(cells_of(mine))
                incoming = {rank: [result[outer_of(overlap)]] for rank, overlap in holders}
            parts = {rank: local[common_part(box, self.region)] for rank, box in boxes.items()}
            return {r: [p] for r, p in parts.items() if p.size and self._partition.axes}, incoming

        transfer(team, local.dtype, plan, Scratch())
        return result
