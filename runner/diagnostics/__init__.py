"""`compare` and `bench`: clients of the engines that check and time the backends."""

from collections.abc import Mapping
from typing import Any


def target_name(setup: Mapping[str, Any]) -> str:
    """Of what a run was made on, as `--backends` takes it."""
    return f"{setup['backend']}:{setup['precision']}"
