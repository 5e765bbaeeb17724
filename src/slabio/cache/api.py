"""The public interface of the cache."""

import functools
import inspect
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Self, overload

from slabio.cache import layout, matching
from slabio.cache.functions import Function
from slabio.cache.handle import CacheHandle, upgrade
from slabio.cache.values import Entry, Record, Value, freeze_inputs, freeze_record

if TYPE_CHECKING:
    from slabio.array import DistArray

_P = ParamSpec("_P")


class Cache:
    """A cache of an expensive function's results by its inputs, kept in an HDF5 file.

    Any number of threads, processes and MPI ranks may use one file at once, and each sees
    the entries of the others. An entry whose `store` has returned survives a kill. No call is
    collective but `load`.

    Parameters
    ----------
    path : str or os.PathLike
        The file, created if it does not exist. It has the layout of GEMSEO's ``HDF5Cache``:
        version 2 if it is new, and otherwise the version that it has.
    node : str
        The group that holds the entries, perhaps nested. Use one node for each function.
    tolerance : float
        Inputs match when ``|query - stored| <= tolerance * (1 + |stored|)`` for every float
        element, and all else is equal. An exact match wins, then the nearest.
    readonly : bool
        Change nothing on disk. Implied for a file or folder that cannot be written.
    durable : bool
        Sync each `store` to disk, so that it also survives a power cut.
    locking : bool
        False lets one process at a time use a file system that has no locks.

    Raises
    ------
    FormatError
        If the file is damaged, or is not a cache of version 2 or 3.

    Examples
    --------
    >>> with slabio.Cache("study.h5", node="wing/aero") as cache:
    ...     index = cache.store({"x": np.array([1.0, 2.0])}, {"lift": 0.5})
    ...     cache.lookup({"x": np.array([1.0, 2.0])}).outputs
    {'lift': 0.5}
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        node: str = "node",
        tolerance: float = 0.0,
        *,
        readonly: bool = False,
        durable: bool = False,
        locking: bool = True,
    ) -> None:
        self._node = layout.node_path(node)
        self.tolerance = tolerance
        self._handle = CacheHandle(path, readonly=readonly, durable=durable, locking=locking)
        self._handle.attach(self._node)
        self._memoized: Function | None = None

    @property
    def path(self) -> str:
        """The absolute path of the HDF5 file."""
        return self._handle.path

    @property
    def node(self) -> str:
        """The group that holds the entries."""
        return self._node

    @property
    def tolerance(self) -> float:
        """How far inputs may lie from stored ones and still match. It can be set."""
        return self._tolerance

    @tolerance.setter
    def tolerance(self, tolerance: float) -> None:
        if not isinstance(tolerance, int | float | numbers.Real):
            raise TypeError(f"tolerance must be a number, not {tolerance!r}")
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and not negative, not {tolerance}")
        self._tolerance = float(tolerance)

    def store(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        jacobian: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> int:
        """Remember an evaluation, and return the index of its entry.

        If exactly these inputs have an entry, it gains the outputs and Jacobian blocks that it
        lacks; what it has is never replaced.

        Parameters
        ----------
        inputs, outputs : dict
            Numbers, booleans and strings by name: scalars, arrays or lists.
        jacobian : dict
            Blocks as ``jacobian[output][input]``, dense or SciPy sparse.

        Raises
        ------
        TypeError, ValueError
            If a value would not come back as it was given. Nothing is stored then.

        Examples
        --------
        >>> with slabio.Cache("study.h5") as cache:
        ...     cache.store({"x": 3.0}, outputs={"y": 9.0})
        ...     cache.store({"x": 3.0}, jacobian={"y": {"x": np.array([[6.0]])}})
        1
        1
        """
        record = freeze_record(self.path, freeze_inputs(self.path, inputs), outputs, jacobian)
        return self._handle.store(self._node, record)

    def lookup(self, inputs: Mapping[str, Any]) -> Entry | None:
        """Return the entry that matches the inputs, or None.

        Examples
        --------
        >>> with slabio.Cache("study.h5", tolerance=1e-6) as cache:
        ...     index = cache.store({"x": 3.0}, {"y": 9.0})
        ...     cache.lookup({"x": 3.000001}).outputs, cache.lookup({"x": 3.1})
        ({'y': 9.0}, None)
        """
        found = self._match(freeze_inputs(self.path, inputs), Record._fields)
        return None if found is None else found[1].entry(found[0])

    def entry(self, index: int) -> Entry:
        """Return the entry with this index, counted from 1, or raise `IndexError`.

        Examples
        --------
        >>> with slabio.Cache("study.h5") as cache:
        ...     cache.entry(cache.store({"mode": "cruise"})).inputs
        {'mode': 'cruise'}
        """
        index = operator.index(index)
        with self._handle.reading(self._node) as node:
            if not (0 < index <= node.last and node.indices(index, index)):
                raise IndexError(
                    f"{self.path}: node {self._node!r} has no entry {index}; "
                    f"it has {len(node)}, counted from 1"
                )
            record = node.read(index)
        return record.entry(index)

    @overload
    def memoize(
        self, function: Callable[_P, Mapping[str, Any]], *, version: str | int | None = None
    ) -> Callable[_P, dict[str, Any]]: ...
    @overload
    def memoize(
        self, *, version: str | int | None = None
    ) -> Callable[[Callable[_P, Mapping[str, Any]]], Callable[_P, dict[str, Any]]]: ...
    def memoize(self, function: Any = None, *, version: str | int | None = None) -> Any:
        """Decorate a function so that it runs only for inputs that the cache has no outputs for.

        Parameters
        ----------
        function : callable
            Its arguments by name, defaults included, are the inputs. It must return a dict of
            outputs, which are stored unless the cache is read-only.
        version : str or int, optional
            Stands for the function's code, as in ``@cache.memoize(version=1)``: the entries then
            outlast any edit, until the version changes. A node without one keeps its entries.

        Raises
        ------
        ValueError
            If the node belongs to another function, or has results from before an edit to this
            one's own code or to a number, string, list or array that it captures as a closure.
            Changes to the globals, functions and other objects that it uses are not seen.

        Examples
        --------
        >>> with slabio.Cache("study.h5") as cache:
        ...     @cache.memoize
        ...     def aero(x, mach=0.8):
        ...         print("computing")
        ...         return {"lift": x * mach}
        ...     aero(2.0), aero(mach=0.8, x=2.0)
        computing
        ({'lift': 1.6}, {'lift': 1.6})
        """
        if function is None:
            return functools.partial(self.memoize, version=version)
        signature = inspect.signature(function)
        kinds = {parameter.kind: name for name, parameter in signature.parameters.items()}
        label = f"{self.path}: {getattr(function, '__name__', function)}"
        if rest := kinds.get(inspect.Parameter.VAR_POSITIONAL):
            raise TypeError(f"{label} takes *{rest}, but inputs need names; name each argument")
        keywords = kinds.get(inspect.Parameter.VAR_KEYWORD)
        identity = Function.of(function, version)
        self._handle.claim(self._node, identity)
        bound_before = (self._memoized or identity).bound
        if list(map(id, bound_before)) != list(map(id, identity.bound)):
            raise ValueError(
                f"{label} is memoized on node {self._node!r} already, with another instance or "
                "closure; give each a node of its own"
            )
        self._memoized = identity

        @functools.wraps(function)
        def memoized(*args: Any, **kwargs: Any) -> dict[str, Any]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
            extra = named.pop(keywords) if keywords else {}
            if twice := named.keys() & extra.keys():
                raise TypeError(f"{label} was given two inputs named {min(twice)!r}")
            # The inputs are copied before the call, which may change its arguments.
            inputs = freeze_inputs(self.path, named | extra)
            found = self._match(inputs, ("inputs", "outputs"), identity)
            if found and found[1].outputs:
                return Record({}, found[1].outputs, {}).entry(found[0]).outputs
            outputs = function(*args, **kwargs)
            if not isinstance(outputs, Mapping):
                raise TypeError(
                    f"{label} must return a dict of outputs by name, not a {type(outputs).__name__}"
                )
            if not self._handle.readonly:
                record = freeze_record(self.path, inputs, outputs, None)
                self._handle.store(self._node, record, identity)
            return dict(outputs)

        return memoized

    def update(self, other: Iterable[Entry]) -> None:
        """Store every entry of another cache, or of any iterable of entries.

        Examples
        --------
        >>> with slabio.Cache("mine.h5") as mine, slabio.Cache("yours.h5") as yours:
        ...     index = yours.store({"x": 1}, {"y": 2})
        ...     mine.update(yours)
        ...     {"x": 1} in mine
        True
        """
        if isinstance(other, Cache):
            with other._handle.reading(other._node) as node:
                function = node.function_in_file() or node.journal.functions().get(node.name)
            if function is not None:
                self._handle.claim(self._node, Function(function))
        for entry in other:
            if not isinstance(entry, Entry):
                raise TypeError(
                    f"{self.path}: update takes a Cache or its entries, not {type(other).__name__}"
                )
            self.store(entry.inputs, entry.outputs, entry.jacobian)

    def load(
        self, name: str, split: Any = 0, *, fill_value: Any = None, comm: Any = None
    ) -> "DistArray":
        """Return one variable over all entries, in index order. This call is collective.

        Parameters
        ----------
        name : str
            ``"inputs/NAME"``, ``"outputs/NAME"`` or ``"jacobian/OUTPUT/INPUT"``.
        split : int, str, tuple or None
            As for `slabio.load`. The first dimension is ``"entry"``, and its coordinate holds
            the indices. Each rank reads its share of the entries and no others.
        fill_value : scalar, optional
            The value for entries that lack the variable. By default they are an error.
        comm : communicator, optional
            As for `slabio.load`.

        Examples
        --------
        >>> with slabio.Cache("study.h5") as cache:
        ...     for x in 1.0, 2.0, 3.0:
        ...         index = cache.store({"x": x}, {"y": x * x})
        ...     cache.load("outputs/y").gather()
        array([1., 4., 9.])
        """
        from slabio.cache.columns import load_column

        return load_column(self._handle, self._node, name, split, fill_value, comm)

    def clear(self) -> None:
        """Delete the entries of this node, and of no other. Any function may then use it.

        Examples
        --------
        >>> with slabio.Cache("study.h5") as cache:
        ...     index = cache.store({"x": 1})
        ...     cache.clear()
        ...     len(cache)
        0
        """
        self._handle.clear(self._node)
        self._memoized = None

    def flush(self) -> None:
        """Move the journal's entries, of all nodes and processes, into the HDF5 file.

        Entries are safe without a flush. It makes them visible to other programs and in copies.

        Examples
        --------
        >>> import h5py
        >>> with slabio.Cache("study.h5") as cache:
        ...     index = cache.store({"x": 1.5})
        ...     cache.flush()
        ...     with h5py.File("study.h5") as file:
        ...         file["node/1/inputs/x"][:]
        array([1.5])
        """
        self._handle.flush(self._node)

    def close(self) -> None:
        """Flush, and end the use of this object. Closing again does nothing.

        Examples
        --------
        >>> cache = slabio.Cache("study.h5")
        >>> cache.close()
        """
        self._handle.close(self._node)

    @staticmethod
    def upgrade(path: str | os.PathLike[str]) -> None:
        """Convert a cache older than version 2 in place, wholly or not at all.

        Examples
        --------
        >>> import h5py
        >>> with h5py.File("old.h5", "w") as file:
        ...     file["node/1/hash"], file["node/1/inputs/x"] = [b"7"], [1.5]
        >>> slabio.Cache.upgrade("old.h5")
        >>> with slabio.Cache("old.h5") as cache:
        ...     {"x": 1.5} in cache
        True
        """
        upgrade(path)

    def __contains__(self, inputs: Mapping[str, Any]) -> bool:
        return self._match(freeze_inputs(self.path, inputs), ("inputs",)) is not None

    def __len__(self) -> int:
        with self._handle.reading(self._node) as node:
            return len(node)

    def __iter__(self) -> Iterator[Entry]:
        """Yield the entries that exist now, in index order."""
        with self._handle.reading(self._node) as node:
            indices = node.indices()
        return (record.entry(index) for index, record in self._handle.records(self._node, indices))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        handle = self._handle
        options = {name: getattr(handle, name) for name in ("readonly", "durable", "locking")}
        return functools.partial(type(self), **options), (self.path, self._node, self._tolerance)

    def __repr__(self) -> str:
        return f"slabio.Cache({self.path!r}, node={self._node!r}, tolerance={self._tolerance})"

    def _match(
        self, inputs: dict[str, Value], parts: tuple[str, ...], function: Function | None = None
    ) -> tuple[int, Record] | None:
        """Return the index and record of the exact match for `inputs`, or else of the nearest."""
        with self._handle.reading(self._node) as node:
            if function:
                node.admit(function)
            found = node.find(inputs, node.hash_of(inputs), parts)
        # NaNs with different bits hash differently, so only the search by tolerance finds them.
        if found or not (self._tolerance or matching.has_nan(inputs)):
            return found
        with self._handle.reading(self._node, with_points=True) as node:
            index = node.nearest(inputs, self._tolerance)
            return None if index is None else (index, node.read(index, parts))
