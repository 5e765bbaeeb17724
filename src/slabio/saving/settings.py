# Forwarded
from slabio.saving.options import GrowingRegion as GrowingRegion
from slabio.saving.options import Settings as Settings
from slabio.saving.options import UnmarkedFill as UnmarkedFill
