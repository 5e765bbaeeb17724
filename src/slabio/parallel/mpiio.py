# Forwarded
from slabio.parallel.mpi import MpiFile as MpiFile
from slabio.parallel.mpi import allows_threads as allows_threads
