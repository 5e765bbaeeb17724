"""An evaluation cache in HDF5 that many processes can share and a kill cannot damage.

``values`` and ``records`` freeze what users give, and ``matching`` compares it. ``datasets`` and
``layout`` know the HDF5 file, and ``index`` the SQLite journal beside it. ``node`` joins the two,
``storage`` keeps them in step under a lock, and ``api`` is the public face.
"""

from slabio.cache.api import Cache
from slabio.cache.records import Entry

__all__ = ["Cache", "Entry"]
