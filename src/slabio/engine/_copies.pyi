from typing import Any

def copy_all(
    copies: list[Any], swap: bool, descriptor: int = ..., reads: list[Any] = ..., /
) -> bool: ...
