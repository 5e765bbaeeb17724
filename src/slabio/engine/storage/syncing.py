# Forwarded
from slabio.engine.storage.files import sync_files as sync_files
from slabio.engine.storage.files import sync_path as sync_path
from slabio.engine.storage.files import sync_paths as sync_paths
