# Forwarded
from slabio.engine.readcache.holding import ChunkCache as ChunkCache
from slabio.engine.readcache.holding import Entry as Entry
