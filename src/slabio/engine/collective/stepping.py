# Forwarded
from slabio.engine.collective.write import Blocks as Blocks
from slabio.engine.collective.write import Stepper as Stepper
