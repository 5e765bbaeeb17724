# Forwarded
from slabio.saving.encode import adapted as adapted
