# Forwarded
from slabio.cf.missing import ValidRange as ValidRange
from slabio.views.decoded import with_invalid_marked as with_invalid_marked
