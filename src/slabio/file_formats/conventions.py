# Forwarded
from slabio.cf.missing import DEFAULT_FILLS as DEFAULT_FILLS
from slabio.cf.references import bounds_of as bounds_of
from slabio.cf.references import coordinates_of as coordinates_of
from slabio.cf.references import data_variables as data_variables
from slabio.cf.references import link_coordinates as link_coordinates
from slabio.cf.references import listed_coordinates as listed_coordinates
from slabio.cf.references import named_in as named_in
from slabio.cf.references import places_of as places_of
from slabio.cf.references import with_listed_coordinates as with_listed_coordinates
