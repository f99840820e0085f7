"""Damaging files and JSON values at random. RUNNER_FUZZ_ROUNDS makes the runs longer."""

import json
import os

ROUNDS = int(os.environ.get("RUNNER_FUZZ_ROUNDS", 300))
ODD_VALUES = [None, True, -1, 0, 3, 2**31, 2**70, 1e400, 0.5, "", "F32", [], [[]], [0, 2**40], {}]
ODD_VALUES += [10**400, 1e308, float("nan"), "AAAA", "\ud800\0"]


def damage_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 2, 8))):
        at, other = draw.randrange(len(data) or 1), draw.randrange(len(data) or 1)
        piece = draw.choice((draw.randbytes(1), b"\xff" * 4, b"\0", data[other : other + 9], b""))
        data[at : at + draw.choice((len(piece), len(piece), 0, 3))] = piece
    return bytes(data[: draw.randrange(len(data) + 1)] if draw.random() < 0.05 else data)


def damage_json(value, draw):
    if not value or not isinstance(value, (dict, list)) or draw.random() < 0.2:
        return draw.choice(ODD_VALUES)
    value = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del value[key]
    else:
        value[key] = damage_json(value[key], draw)
    return value


def mutated(document, draw):
    return json.dumps(damage_json(document, draw)).encode()
