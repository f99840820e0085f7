"""The most that the server takes, and the longest that it waits for a client."""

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
    max_containers: int = 1 << 16  # objects and arrays in a body; each takes 25 times its text
    max_tokens: int = 32_768  # written for one choice
    max_logprobs: int = 1 << 20  # of a request's echoed prompts, with their alternatives
    max_choices: int = 64  # prompts times `n`
    transcriptions: int = 8  # that may be in their first minute; the rest wait
    headers_s: float = 10  # for a request's headers to arrive
    stall_s: float = 30  # by which a body, or the reading of an answer, may fall behind
    slowest_rate: float = 4096  # bytes a second that those must then keep up
    longest_step_s: float = 120  # of the models, before /health says that they have stalled

    def queue_mb(self, kind: str) -> int:
        """Of the bodies in hand for a model. Uploads are on disk, and JSON is in memory."""
        return 8 * self.max_upload_mb if kind == "whisper" else 16 * self.max_json_mb
