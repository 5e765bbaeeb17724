# Forwarded
from slabio.cf.missing import LIMITS as LIMITS
from slabio.cf.missing import with_widest_limits as with_widest_limits
