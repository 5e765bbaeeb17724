"""The communicator, agreement on errors, and moving cells between ranks.

Only this package imports mpi4py, and only under a launcher or when handed a communicator.
"""

from slabio.parallel.comm import SELF, Comm
from slabio.parallel.launch import as_comm, world

__all__ = ["SELF", "Comm", "as_comm", "world"]
