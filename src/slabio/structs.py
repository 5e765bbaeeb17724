"""A ``dataclass`` that costs a quarter as much to define, which is a large part of start-up.

The standard decorator compiles up to six methods from source for each class, and a short script
defines about a hundred classes. This one compiles only ``__init__``. ``frozen=True`` is enforced
by the type checker, which sees the standard decorator, and not at run time; that also makes
instances three times as fast to create. Public classes use the standard decorator.
"""

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING

__all__ = ["dataclass", "replace"]

if TYPE_CHECKING:
    from dataclasses import dataclass, replace
else:

    def dataclass(cls=None, /, *, frozen=False, eq=True, repr=True, **options):
        def define(cls):
            cls = dataclasses.dataclass(cls, eq=False, repr=False, **options)
            if repr and "__repr__" not in vars(cls):
                cls.__repr__ = _repr
            if eq and "__eq__" not in vars(cls):
                fields = [field for field in dataclasses.fields(cls) if field.compare]
                key = operator.attrgetter("__class__", *[field.name for field in fields])
                names = [field.name for field in fields if field.hash is not False]
                hashed = operator.attrgetter("__class__", *names)
                cls.__eq__ = lambda a, b: key(a) == key(b) if type(a) is type(b) else NotImplemented
                if "__hash__" not in vars(cls):
                    cls.__hash__ = (lambda self: hash(hashed(self))) if frozen else None
            return cls

        return define if cls is None else define(cls)

    def replace(instance, /, **changes):
        """The standard function goes through the fields' descriptions in every call."""
        positions, values_of = _arguments(type(instance))
        cls, *values = values_of(instance)
        for name in changes:
            values[positions[name]] = changes[name]
        return cls(*values)

    @functools.cache
    def _arguments(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.init]
        return {name: n for n, name in enumerate(names)}, operator.attrgetter("__class__", *names)

    def _repr(self):
        names = [field.name for field in dataclasses.fields(self) if field.repr]
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({values})"
