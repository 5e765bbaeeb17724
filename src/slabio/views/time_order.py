# Forwarded
from slabio.cf.times import is_time_coordinate as is_time
from slabio.cf.times import is_time_name as is_time_name
from slabio.cf.times import time_order_warning as time_order_warning

__all__ = ["is_time", "is_time_name", "time_order_warning"]
