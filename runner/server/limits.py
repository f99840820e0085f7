"""The most that the server takes. Anything beyond is refused before any model runs."""

from dataclasses import dataclass

from runner.text.options import DEFAULT_CACHE_MB


@dataclass(frozen=True)
class Limits:
    max_upload_mb: int = 500
    max_audio_minutes: float = 600
    max_prompt_tokens: int = 262_144  # over all of a request's choices
    max_queue: int = 128  # requests running or waiting, for each model
    batch_size: int = 32  # RWKV rows decoded together
    cache_mb: float = DEFAULT_CACHE_MB  # of RWKV states
    max_json_mb: int = 4
    max_tokens: int = 32_768  # written for one choice
    max_logprobs: int = 1 << 20  # of a request's echoed prompts, with their alternatives
    max_choices: int = 64  # prompts times `n`
    transcriptions: int = 8  # that share a batch; the rest wait
    stall_s: float = 30  # of silence in the middle of a request's body
