# Forwarded
from slabio.engine.composite import end_to_end


def Joined(schema, parts, axis, edges):
    return end_to_end(schema, parts, axis)
