# Forwarded
from slabio.file_formats.zarr.definition import check_name as check_name
from slabio.file_formats.zarr.definition import define as define
