"""Short names for the well-known models."""

from pathlib import Path
from typing import Literal

Family = Literal["rwkv", "whisper"]
TITLES: dict[Family, str] = {"rwkv": "RWKV", "whisper": "Whisper"}

DEMO = Path(__file__).with_name("demo.safetensors")
DEFAULT_RWKV = "fla-hub/rwkv7-0.4B-g1"

_SMALLER = ("tiny", "base", "small", "medium")
_OPENAI = (*_SMALLER, *(f"{size}.en" for size in _SMALLER), "large-v2", "large-v3")
_DISTILLED = ("small.en", "medium.en", "large-v2", "large-v3")
_G1K = ("1.5", "2.9", "7.2", "13.3")
_G1D = "BlinkDL/rwkv7-g1:rwkv7-g1d"

SHORT_NAMES: dict[Family, dict[str, str]] = {
    "whisper": {
        **{size: f"openai/whisper-{size}" for size in _OPENAI},
        "large-v1": "openai/whisper-large",
        "large": "openai/whisper-large-v3",
        "large-v3-turbo": "openai/whisper-large-v3-turbo",
        "turbo": "openai/whisper-large-v3-turbo",
        **{f"distil-{size}": f"distil-whisper/distil-{size}" for size in _DISTILLED},
    },
    "rwkv": {
        "demo": str(DEMO),
        "rwkv7-0.1b": "fla-hub/rwkv7-0.1B-g1",
        "rwkv7-0.4b": DEFAULT_RWKV,
        **{f"rwkv7-{size}b": f"RWKV/RWKV7-G1k-{size}B-20260930" for size in _G1K},
        "rwkv7-g1d-0.1b": f"{_G1D}-0.1b-20260129-ctx8192.pth",
        "rwkv7-g1d-0.4b": f"{_G1D}-0.4b-20260210-ctx8192.pth",
        "rwkv6-1.6b": "BlinkDL/rwkv-6-world:RWKV-x060-World-1B6-v2.1-20240328-ctx4096.pth",
        "rwkv5-0.4b": "BlinkDL/rwkv-5-world:RWKV-5-World-0.4B-v2-20231113-ctx4096.pth",
        "rwkv5-1.5b": "RWKV/rwkv-5-world-1b5",
        "rwkv5-3b": "RWKV/rwkv-5-world-3b",
        "rwkv5-7b": "RWKV/v5-Eagle-7B-HF",
        "rwkv4-169m": "RWKV/rwkv-4-169m-pile",
        "rwkv4-430m": "RWKV/rwkv-4-430m-pile",
    },
}
