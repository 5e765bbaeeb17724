# Forwarded
from slabio.saving.lossy import RECORDS as RECORDS
from slabio.saving.lossy import recorded_in as recorded_in
