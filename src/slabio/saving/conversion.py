# Forwarded
from slabio.saving.encode import Conversion as Conversion
from slabio.saving.encode import Filling as Filling
from slabio.saving.encode import _requested_cast as requested_cast
from slabio.saving.lossy import ErrorMeter as ErrorMeter
from slabio.saving.lossy import Rounding

rounding_for = Rounding.of
__all__ = ["requested_cast"]
