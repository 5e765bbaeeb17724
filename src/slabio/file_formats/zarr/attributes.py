# Forwarded
from slabio.file_formats.zarr.metadata import DIMENSIONS as DIMENSIONS
from slabio.file_formats.zarr.metadata import FILL as FILL
from slabio.file_formats.zarr.metadata import to_json as to_json
