"""Make samples/hello.wav with a synthetic voice.

pip install piper-tts huggingface_hub soundfile soxr
python scripts/make_sample.py
"""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

SENTENCE = "Hello, and welcome. This short recording was made by a computer."
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
OUTPUT = Path(__file__).resolve().parents[1] / "samples" / "hello.wav"


def main() -> None:
    files = [hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    voice = PiperVoice.load(*files)
    pause = np.zeros(voice.config.sample_rate // 4, np.float32)
    parts = [pause]
    # With no noise, the voice says it the same way every time.
    for sentence in voice.synthesize(SENTENCE, SynthesisConfig(noise_scale=0, noise_w_scale=0)):
        parts += [0.7 * sentence.audio_float_array, pause]
    samples = soxr.resample(np.concatenate(parts), voice.config.sample_rate, RATE)
    soundfile.write(OUTPUT, samples, RATE, "PCM_16")
    print(f"{OUTPUT}: {len(samples) / RATE:.2f} s")


if __name__ == "__main__":
    main()
