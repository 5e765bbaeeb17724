# Forwarded
from slabio.file_formats.hdf5.editor import Editor as Editor
from slabio.file_formats.hdf5.editor import edit as edit
