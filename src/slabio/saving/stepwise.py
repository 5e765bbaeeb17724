# Forwarded
from slabio.saving.jobs import Budget as Budget
from slabio.saving.jobs import converted_bytes as converted_bytes
from slabio.saving.jobs import next_steps as next_steps
from slabio.saving.jobs import with_stepping as with_stepping
