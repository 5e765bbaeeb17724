# Forwarded
from slabio.saving.append import store as store
