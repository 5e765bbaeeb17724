# Forwarded
from slabio.engine.commit.transaction import Stage as Stage
