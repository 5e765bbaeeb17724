# Forwarded
from slabio.engine.storage.files import exists as exists
from slabio.engine.storage.files import followed as followed
from slabio.engine.storage.files import is_file as is_file
from slabio.engine.storage.files import is_folder as is_folder
from slabio.engine.storage.files import privacy as privacy
from slabio.engine.storage.files import status as status
