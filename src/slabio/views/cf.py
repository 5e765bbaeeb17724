# Forwarded
from slabio.cf.missing import MISSING as MISSING
from slabio.cf.missing import VALID as VALID
from slabio.cf.missing import markers_in as markers_in
from slabio.cf.packing import PACKING as PACKING
from slabio.cf.packing import Packing as Packing
from slabio.cf.packing import is_scaled as is_scaled
from slabio.cf.packing import with_unpacked_limits as with_unpacked_limits
from slabio.views.decoded import decoded as decoded
