# Forwarded
from slabio.saving.lossy import Pack as Pack
