# Forwarded
from slabio.cf.times import NOT_A_TIME as NOT_A_TIME
from slabio.cf.times import Recount as Recount
from slabio.cf.times import as_cf_times as as_cf_times
from slabio.cf.times import calendar_of as calendar_of
from slabio.cf.times import is_duration as is_duration
from slabio.cf.times import is_time as is_time
from slabio.cf.times import same_times as same_times
from slabio.cf.times import time_attrs as time_attrs
from slabio.cf.times import units_of_bounds as units_of_bounds
from slabio.cf.times import units_to_store as units_to_store
