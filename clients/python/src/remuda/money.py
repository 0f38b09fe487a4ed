"""The API counts in millionths of a dollar."""

import math

from .errors import RemudaError

MICROS_PER_USD = 1_000_000


def to_micros(usd: float) -> int:
    if not math.isfinite(usd) or usd < 0:
        raise RemudaError(f"a budget cannot be {usd}; give zero or more dollars")
    return round(usd * MICROS_PER_USD)
