"""What a new file of some format can hold, so that a conversion knows before it starts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from slabio.schema import Schema


class Capacity(ABC):
    """Checks of what a format can hold. Each raises `TypeError` or `ValueError` with the reason."""

    has_enums = True
    """Whether the format can store an enum type."""

    @abstractmethod
    def check_variable(self, name: str, schema: Schema, is_label: bool) -> None:
        """Check a variable's full name, its type and its dimensions, but not its attributes."""

    @abstractmethod
    def check_group(self, name: str) -> None: ...

    @abstractmethod
    def check_attribute(self, name: str, value: Any) -> None: ...

    def keeps(self, schema: Schema) -> bool:
        """Tell whether a variable from a file of this format fits in the very type that it has."""
        return False

    def loss_of(self, schema: Schema) -> str | None:
        """Describe what other readers will miss of a variable, as words to follow its name."""
        return None
