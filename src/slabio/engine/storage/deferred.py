# Forwarded
from slabio.engine.storage.output import take_deferred as take  # noqa: F401
