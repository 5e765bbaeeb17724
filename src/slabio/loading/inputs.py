# Forwarded
from slabio.join.inputs import index_coordinate as index_coordinate
