# Forwarded
from slabio.cf.references import REFERRING_ATTRS as REFERRING_ATTRS
from slabio.cf.references import companions_of as companions_of
from slabio.cf.references import references_in as references_in
from slabio.cf.references import referred_to as referred_to
