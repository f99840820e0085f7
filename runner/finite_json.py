"""Reading JSON without the NaNs and infinities that Python's parser lets through."""

import json
import math


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


FINITE_JSON = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
