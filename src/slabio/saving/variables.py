# Forwarded
from slabio.saving.encode import new_variable as new_variable
