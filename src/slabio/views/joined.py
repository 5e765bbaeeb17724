# Forwarded
from slabio.join.variables import concatenated as concatenated
from slabio.views.closeness import other_units as other_units
from slabio.views.closeness import same_attrs as same_attrs
from slabio.views.closeness import same_value as same_value
