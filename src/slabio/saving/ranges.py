# Forwarded
from slabio.saving.survey import surveyed as with_ranges

__all__ = ["with_ranges"]
