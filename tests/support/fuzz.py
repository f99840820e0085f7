"""Damaging JSON documents at random."""

import copy
import json

ODD = [None, True, -1, 0, 2**70, 10**400, 1e308, float("nan"), "", "AAAA", "\ud800\0", [], {}, [[]]]


def mutated(document, chance):
    """With one value, at any depth, dropped or swapped for something odd."""
    document = holder = copy.deepcopy(document)
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.8):
            break
        holder = holder[key]
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return json.dumps(document).encode()
