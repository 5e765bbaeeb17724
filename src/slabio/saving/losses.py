# Forwarded
from slabio.saving.lossy import Losses as Losses
