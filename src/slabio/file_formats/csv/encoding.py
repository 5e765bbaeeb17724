"""Name the encoding of text for which the caller gave none."""

import math
import re

NARROW = ["utf_8", "cp1252"]
WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]

# Nearly any bytes are valid Windows-1252, but other scripts come out as runs of rare characters.
_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f\xa0«»“”„]{3,}")
_COMMON_LETTERS = frozenset("äöüßéèàçñåø")


def detect_encoding(sample: bytes, candidates: list[str]) -> str | None:
    """Return the candidate that fits a sample best, or None if it is valid in none of them."""
    from charset_normalizer import from_bytes

    # The default threshold is made for prose, and refuses a header such as "T °C;µ;±".
    matches = from_bytes(
        sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    for match in sorted(matches, key=lambda match: match.encoding != "utf_8"):
        # Nearly any bytes are valid UTF-16 too, but a table of numbers is mostly ASCII.
        text = str(match)
        if candidates is NARROW or match.bom or 2 * len(text.encode("ascii", "ignore")) > len(text):
            return match.encoding
    return None


def is_western(text: str) -> bool:
    """Tell whether text that was decoded as Windows-1252 can have been meant that way."""
    return all(set(run.lower()) <= _COMMON_LETTERS for run in _NON_ASCII_RUN.findall(text))
