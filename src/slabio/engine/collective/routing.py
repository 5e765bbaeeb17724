# Forwarded
from slabio.engine.collective.schedule import ROUND_BYTES as ROUND_BYTES
from slabio.engine.collective.schedule import Placement as Placement
from slabio.engine.collective.schedule import Slabs as Slabs
