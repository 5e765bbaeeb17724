# Forwarded
from slabio.parallel.protocol import describe as describe
