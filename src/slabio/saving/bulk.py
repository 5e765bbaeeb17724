# Forwarded
from slabio.engine.collective.write import Progress as Progress
