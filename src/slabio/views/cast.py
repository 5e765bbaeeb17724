# Forwarded
from slabio.cf.casts import Cast as Cast
from slabio.cf.casts import applicable as applicable
from slabio.cf.casts import cast_attrs as cast_attrs
from slabio.cf.casts import is_lossless as is_lossless
from slabio.cf.casts import parse_dtype as parse_dtype
from slabio.views.decoded import cast as cast
