"""Run one peer once, greedily, and print what happened as JSON. Each run is a process."""

import json
import sys
import time


def faster_whisper(model: str, threads: str, compute_type: str, batch: str, *files: str) -> dict:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    whisper = WhisperModel(model, "cpu", compute_type=compute_type, cpu_threads=int(threads))
    options = {"language": "en", "beam_size": 1, "best_of": 1}
    if batch != "1":
        whisper, options["batch_size"] = BatchedInferencePipeline(whisper), int(batch)
    segments = (segment for file in files for segment in whisper.transcribe(file, **options)[0])
    return {"text": "".join(segment.text for segment in segments)}


def whisper_cpp(model: str, threads: str, audio: str) -> dict:
    import soundfile
    from pywhispercpp.model import Model

    samples, _ = soundfile.read(audio, dtype="float32")
    # whisper.cpp's own program has no Python to start, so the clock starts here.
    start = time.perf_counter()
    whisper = Model(model, context_params={"flash_attn": True}, n_threads=int(threads))
    segments = whisper.transcribe(samples, language="en", greedy={"best_of": 1})
    text = " ".join(segment.text for segment in segments)
    return {"text": text, "seconds": time.perf_counter() - start}


def llama_cpp(model: str, prompt_tokens: str, new_tokens: str, threads: str) -> dict:
    import llama_cpp
    import numpy as np

    cores = {"n_threads": int(threads), "n_threads_batch": int(threads)}
    llama = llama_cpp.Llama(model, n_ctx=2048, verbose=False, **cores)
    llama.eval([1])  # brings the mapped weights in, which is part of loading
    start = time.perf_counter()
    llama.eval(list(range(1000, 1000 + int(prompt_tokens))))
    middle = time.perf_counter()
    for _ in range(int(new_tokens)):
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        llama.eval([int(np.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())])
    timings = {"prefill_s": middle - start, "decode_s": time.perf_counter() - middle}
    return {"timings": timings}


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (faster_whisper, whisper_cpp, llama_cpp)}
    print(json.dumps(peers[sys.argv[1]](*sys.argv[2:])))
