# Forwarded
from slabio.file_formats.zarr.catalog import inspect_store as inspect_store
