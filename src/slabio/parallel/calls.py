# Forwarded
from slabio.parallel.comm import collective_call as collective_call
