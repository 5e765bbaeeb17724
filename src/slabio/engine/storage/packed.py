# Forwarded
from slabio.engine.storage.stores import PackedStore as PackedStore
from slabio.engine.storage.stores import opened as opened
