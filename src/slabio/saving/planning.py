# Forwarded
from slabio.saving.plan import make_plan as make_plan
