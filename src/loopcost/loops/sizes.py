"""Sizes of memory, as people type them."""

import math
import re
from numbers import Real

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b|bytes?)?")


def parse_bytes(size: str | float) -> int:
    """Read "2GB" as decimal, and "1.5 GiB" or "512m" as binary. A number counts bytes."""
    count = math.nan
    if isinstance(size, Real) and not isinstance(size, bool):
        count = float(size)
    elif match := isinstance(size, str) and _SIZE.fullmatch(size.strip().lower().replace("_", "")):
        number, prefix, suffix = match.groups()
        count = float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " ")
    if 0 < count < 1:
        raise ValueError(f"memory={size!r} is less than a byte; give a size, not a share")
    if not 0 <= count < math.inf:
        raise ValueError(f"memory must be bytes, or text like '2GB' or '1.5 GiB', not {size!r}")
    return int(count)
