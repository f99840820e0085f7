import errno
import io
import json
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, repeat

import av
import numpy as np
import openai
import pytest
import soundfile

import runner
from runner.speech import speaker_models, transcriber
from runner.speech.progress import WindowResult
from runner.speech.tasks import Future
from support import ROOT
from support.server import FORM, answer, form, send, serving, wait_for_requests
from support.speakers import Pitches
from support.text import tiny_model

HELLO = ROOT / "samples/hello.wav"


@pytest.fixture(scope="module")
def whisper(whisper_tiny):
    return runner.load_whisper(whisper_tiny)


@pytest.fixture(scope="module")
def server(whisper):
    with serving(tiny_model(), whisper, max_upload_mb=2, max_audio_minutes=2) as running:
        yield running


@pytest.fixture
def command(cli, whisper_tiny):
    return lambda *flags: cli("whisper", "--model", whisper_tiny, *flags).out


def transcribe(server, file=HELLO, **fields):
    return server.client.audio.transcriptions.create(model="whisper-1", file=file, **fields)


def flac(samples, rate=16000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="FLAC")
    return file.getvalue()


@pytest.mark.parametrize("style", ["text", "srt", "vtt"])
def test_a_text_format_is_the_commands(server, command, style):
    expected = command(HELLO, "--format", style)
    assert "welcome" in expected and transcribe(server, response_format=style) == expected


def test_diarized_json_and_its_stream_have_the_commands_segments(server, command, monkeypatch):
    loaded = []
    monkeypatch.setattr(
        speaker_models, "_loaded", lambda name, *_: loaded.append(name) or Pitches()
    )
    wanted = json.loads(command(HELLO, "--speakers", 1, "--format", "json"))["segments"]
    fields = {"response_format": "diarized_json", "extra_body": {"speakers": 1}}
    whole, events = transcribe(server, **fields), transcribe(server, stream=True, **fields)
    assert type(whole).model_validate(whole.to_dict()).task == "transcribe"
    for segments in (whole.segments, [e for e in events if e.type == "transcript.text.segment"]):
        assert [(each.speaker, each.start, each.text) for each in segments] == [
            ("SPEAKER_00", each["start"], each["text"]) for each in wanted
        ]
    with suppress(openai.BadRequestError):
        transcribe(server, extra_body={"diarize": True, "speaker_model": "a client's choice"})
    assert set(loaded) == {None}


def test_json_and_its_stream_have_the_commands_text(server, command, tmp_path):
    samples, rate = soundfile.read(HELLO)
    path = tmp_path / "twice.flac"
    path.write_bytes(flac(np.concatenate([samples, np.zeros(30 * rate), samples]), rate))
    expected = json.loads(command(path, "--format", "json"))["text"].strip()
    assert transcribe(server, path, temperature=0).text == expected
    *deltas, done = transcribe(server, path, stream=True)
    assert len(deltas) > 1 and {event.type for event in deltas} == {"transcript.text.delta"}
    assert "".join(event.delta for event in deltas) == done.text == expected


def test_verbose_json_has_the_commands_segments_and_words(server, command):
    flags = ["--word-timestamps", "--language", "en", "--initial-prompt", "Hi!", "--no-vad"]
    expected = json.loads(command(HELLO, "--format", "json", *flags))
    reply = transcribe(
        server,
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
        language="en",
        prompt="Hi!",
        extra_body={"vad": False},
    )
    assert (reply.language, reply.duration) == ("en", expected["duration"])
    assert [segment.to_dict() for segment in reply.segments] == expected["segments"]
    words = [word for segment in expected["segments"] for word in segment["words"]]
    assert [(word.word, word.start, word.end) for word in reply.words] == [
        (word["word"].strip(), word["start"], word["end"]) for word in words
    ]


@pytest.mark.parametrize(
    "style",
    [
        "json",
        *(pytest.param(s, marks=pytest.mark.slow) for s in ("verbose_json", "text", "srt", "vtt")),
    ],
)
@pytest.mark.slow
def test_a_translation_is_the_commands(server, command, style, speech_fixtures):
    path = speech_fixtures / "languages/de.flac"
    reply = server.client.audio.translations.create(
        model="whisper", file=path, response_format=style
    )
    expected = command(path, "--task", "translate", "--format", style.removeprefix("verbose_"))
    if style.endswith("json"):
        reply, expected = reply.text, json.loads(expected)["text"].strip()
    assert expected and reply == expected


def test_silence_gives_an_empty_transcript(server):
    silence = flac(np.zeros(16000))
    assert transcribe(server, silence, response_format="verbose_json").segments == []
    assert [event.text for event in transcribe(server, silence, stream=True)] == [""]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 1.5}, "temperature"),
        ({"response_format": "docx"}, "response_format"),
        ({"extra_body": {"speakers": "3-2"}}, "a count or a range"),
        ({"extra_body": {"diarize": True}}, "shows no speakers"),
        ({"timestamp_granularities": ["word"]}, "needs verbose_json"),
        ({"stream": True, "response_format": "srt"}, "not srt"),
        ({"include": ["logprobs"]}, "include"),
        ({"language": "klingon"}, "klingon"),
        ({"file": b"not audio"}, "cannot read the audio"),
        ({"file": b""}, "empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(server, **fields)


@pytest.mark.parametrize(
    "kind", ["application/x-www-form-urlencoded", "multipart/form-data; boundary=x"]
)
def test_a_path_in_place_of_an_upload_is_refused(server, kind):
    body, headers = f"file={HELLO}".encode(), f"Content-Type: {kind}\r\n"
    assert answer(send(server, "/v1/audio/transcriptions", body, headers=headers))[0] == 400


def test_a_playlist_opens_nothing(server):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/a.wav"
        for target in (url, HELLO):
            playlists = {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{target}\n#EXT-X-ENDLIST",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                str(HELLO): "the name is no path",
            }
            for name, text in playlists.items():
                with pytest.raises(openai.BadRequestError, match="not audio"):
                    transcribe(server, (name, text.encode()))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_too_large_and_too_long_are_refused_whatever_the_header_says(server):
    long = flac(np.zeros(16000 * 130))
    unstated = long[:21] + bytes([long[21] & 0xF0, 0, 0, 0, 0]) + long[26:]
    for file, cause in [(bytes(3 << 20), "2 MiB"), (long, "2 minutes"), (unstated, "2 minutes")]:
        with pytest.raises(openai.APIStatusError, match=cause) as refusal:
            transcribe(server, file)
        assert refusal.value.status_code == 413


def test_an_endless_transcription_starves_nothing_and_ends_with_its_client(server, monkeypatch):
    usual, closed = transcriber.transcribe_speech, []

    def endless_in_german(context, buffer, progress):
        if context.options.language != "de":
            yield from usual(context, buffer, progress)
            return
        try:
            segment = runner.Segment(0, 0, 0, 1, "a", (), 0, 0, 0, 0)
            yield Future.of(WindowResult(16000, [segment]))
            while True:
                yield Future.of(WindowResult(16000))
        finally:
            closed.append(True)

    monkeypatch.setattr(transcriber, "transcribe_speech", endless_in_german)
    with transcribe(server, language="de", stream=True), ThreadPoolExecutor() as pool:
        short = pool.submit(transcribe, server)
        reply = server.client.completions.create(model="rwkv", prompt="a", max_tokens=3)
        assert reply.usage.completion_tokens == 3 and "welcome" in short.result().text
    wait_for_requests(server, 0)
    transcribe(server, flac(np.zeros(1600)))
    assert closed == [True]


def test_long_recordings_do_not_keep_a_short_one_waiting(whisper, monkeypatch):
    usual = transcriber.transcribe_speech

    def endless_in_german(context, buffer, progress):
        if context.options.language != "de":
            return usual(context, buffer, progress)
        said = [runner.Segment(0, 0, 0, 1, "a", (), 0, 0, 0, 0)]
        return (Future.of(WindowResult(16000 * end, said * (end == 1))) for end in count(1))

    monkeypatch.setattr(transcriber, "transcribe_speech", endless_in_german)
    with (
        serving(whisper=whisper, transcriptions=1) as server,
        transcribe(server, language="de", stream=True),
    ):
        assert "welcome" in transcribe(server).text


def test_the_pass_before_sequential_decoding_lets_others_by_and_ends_with_its_client(
    server, monkeypatch
):
    monkeypatch.setattr(transcriber, "loudest_values", lambda *_: repeat([0.0]))
    fields = form(flac(np.zeros(1600)), vad="false")
    with send(server, "/v1/audio/transcriptions", fields, headers=FORM):
        while not server.worker.jobs:
            time.sleep(0.01)
        assert "welcome" in transcribe(server).text
    wait_for_requests(server, 0)


@pytest.mark.parametrize("flags", [{}, {"vad": "false"}], ids=["vad", "sequential"])
def test_a_small_file_whose_clock_runs_for_days_is_refused(server, flags):
    file = io.BytesIO()
    with av.open(file, "w", format="matroska", options={"live": "1"}) as container:
        stream = container.add_stream("pcm_s16le", 16000, layout="mono")
        for hour in range(82):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), layout="mono")
            frame.sample_rate, frame.pts = 16000, hour * 3600 * 16000
            container.mux(stream.encode(frame))
    upload = form(file.getvalue(), **flags)
    assert answer(send(server, "/v1/audio/transcriptions", upload, headers=FORM))[0] == 413


def test_a_full_disk_is_named(server, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", no_space)
    with pytest.raises(openai.InternalServerError, match="No space left") as refusal:
        transcribe(server, bytes(3 << 19))
    assert refusal.value.status_code == 503


def test_a_failure_while_transcribing_reaches_the_client(server, monkeypatch):
    monkeypatch.setattr(transcriber, "transcribe_speech", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        transcribe(server, stream=True)


def test_eight_uploads_share_a_batch_and_each_gets_its_own_text(whisper, monkeypatch):
    samples, rate = soundfile.read(HELLO)
    files = [flac(samples[: round(rate * seconds)]) for seconds in np.linspace(1.4, 4.5, 8)]
    alone = ["".join(s.text for s in whisper.transcribe(io.BytesIO(f))).lstrip() for f in files]
    with serving(whisper=whisper) as server, ThreadPoolExecutor(8) as pool:
        engine, sizes, held = server.worker._scheduler.engine, [], []
        step, submit = engine._step, server.worker.submit
        monkeypatch.setattr(engine, "_step", lambda x, s: sizes.append(len(x)) or step(x, s))
        monkeypatch.setattr(server.worker, "submit", held.append)
        answers = [pool.submit(transcribe, server, file) for file in files]
        while len(held) < 8:
            time.sleep(0.01)
        for job in held:
            submit(job)
        assert [answer.result().text for answer in answers] == alone
    assert max(sizes) >= 4  # on a CPU they join a step apart, and the shortest soon leave


def test_damage_is_told_to_the_client(server):
    create = server.client.audio.transcriptions.with_raw_response.create
    upload = {"model": "whisper", "file": ("cut.wav", HELLO.read_bytes()[:60_000])}
    with pytest.warns(runner.RunnerWarning):
        [in_body] = json.loads(create(**upload).content)["warnings"]
        [in_header] = json.loads(create(**upload, response_format="srt").headers["Runner-Warnings"])
    assert "cut short" in in_body and in_header == in_body
