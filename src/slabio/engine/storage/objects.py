# Forwarded
from slabio.engine.storage.remote import UNKNOWN_SIZE as UNKNOWN_SIZE
from slabio.engine.storage.remote import RemoteFile as RemoteFile
