# Forwarded
from slabio.file_formats.zarr.nodes import store_at as store_at
