# Forwarded
from slabio.engine import composite
from slabio.engine.composite import padded as padded

Mosaic = composite.Composite.of


def Part(source, origin, place):
    own, outer = ([a for a, r in enumerate(box) if len(r) > 1] for box in (origin, place))
    axes = tuple(map(dict(zip(outer, own, strict=False)).get, range(len(place))))
    return composite.Component(source, origin, place, axes)


def overlap(boxes, ndim):
    from slabio.file_formats.hdf5.virtual import _overlap

    return _overlap(boxes)
