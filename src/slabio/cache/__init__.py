"""An evaluation cache in HDF5 that many processes can share and a kill cannot damage.

New entries are committed to a *journal*, a SQLite file beside the HDF5 file, and a *flush* moves
them into the HDF5 file. A *node* is the HDF5 group that holds the entries of one function.

``values`` copies what users give into immutable bytes, which ``matching`` compares. ``layout``
reads and writes the HDF5 file, and ``journal`` the SQLite file. ``handle`` shows the two as one
list of entries, under the lock of ``files``. ``api`` is the public interface, and ``functions``
keeps each node to the function that is memoized on it.
"""

from slabio.cache.api import Cache
from slabio.cache.values import Entry

__all__ = ["Cache", "Entry"]
