"""Recordings read in other processes, as they are for CUDA, against the same read in this one."""

import json

import numpy as np
import pytest

import runner
from runner.audio import open_audio
from runner.speech import readers, transcriber
from runner.speech.buffer import SampleBuffer
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.readers import Order, Reader, ReaderPool
from runner.speech.reading import find_windows
from support.media import encoded, wav
from support.speech import HELLO, RATE, read, silence


@pytest.fixture(scope="module")
def pool():
    made = ReaderPool(1)
    yield made
    for process in made.idle:
        process.kill()


def recording(path, seconds):
    path.write_bytes(wav(np.resize(np.r_[read(), silence(3), read() / 20], seconds * RATE)))
    return str(path)


def contents(item):
    if isinstance(item, int):
        return item
    arrays = item.mel(80), item.chunks.samples, item.chunks.probabilities
    return item.spans, item.stretches, [array.tobytes() for array in arrays]


@pytest.mark.parametrize(
    ("seconds", "options", "position"),
    [(310, {}, 0), (70, {"start": 5, "end": 66, "vad_threshold": 0.3}, 40 * RATE)],
)
def test_a_reader_gives_the_windows_that_this_process_finds(
    pool, tmp_path, seconds, options, position
):
    path, options = recording(tmp_path / "a.wav", seconds), SpeechOptions(**options)
    with open_audio(path, options) as audio:
        buffer = SampleBuffer(audio.streams()[0], options.start_sample)
        expected = [contents(item) for item in find_windows(buffer, options, position, 80, 0)]
    reader = Reader(pool, Order(path, options, None, position, 80))
    assert [contents(item) for item in reader] == expected
    assert (reader.length, len(pool.idle)) == (buffer.length, 1)


def test_a_readers_warnings_and_errors_are_raised_here(pool, tmp_path):
    path = tmp_path / "cut.wav"
    path.write_bytes(HELLO.read_bytes()[:-20_000])
    for _ in range(2):
        with pytest.warns(runner.RunnerWarning, match="cut short"):
            assert list(Reader(pool, Order(str(path), SpeechOptions(), None, 0, 80)))
    with pytest.raises(runner.InputError, match="runs past the limit"):
        list(Reader(pool, Order(str(HELLO), SpeechOptions(), 1, 0, 80)))


def test_a_path_is_relative_to_the_folder_that_the_program_is_in_now(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording(tmp_path / "a.wav", 3)
    assert len(list(Reader(pool, Order("a.wav", SpeechOptions(), None, 0, 80)))) == 1


def test_a_relative_path_in_a_removed_folder_is_an_error_and_takes_no_process(
    pool, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(FileNotFoundError):
        Reader(pool, Order("a.wav", SpeechOptions(), None, 0, 80))
    assert len(list(Reader(pool, Order(str(HELLO), SpeechOptions(), None, 0, 80)))) == 1
    assert len(pool.idle) == 1


def test_a_reader_that_dies_is_an_error_and_the_next_recording_gets_another(pool):
    order = Order(str(HELLO), SpeechOptions(), None, 0, 80)
    pool.idle[-1].popen.kill()
    with pytest.raises(runner.InputError, match="has died"):
        next(reader := Reader(pool, order))
    reader.close()
    assert len(list(Reader(pool, order))) == 1


def test_a_reader_ends_by_itself_when_its_parent_has_gone(tmp_path):
    [process] = (own := ReaderPool(1)).idle
    next(Reader(own, Order(recording(tmp_path / "a.wav", 200), SpeechOptions(), None, 0, 80)))
    process.connection.close()
    assert process.popen.wait(60) == 0


@pytest.mark.slow
def test_a_folder_read_by_processes_gives_the_same_transcripts(
    cli, whisper_tiny, pool, tmp_path, monkeypatch
):
    (folder := tmp_path / "in").mkdir()
    recording(folder / "a.wav", 12)
    (folder / "b.mp3").write_bytes(encoded(read(), "mp3", "mp3", RATE))

    def transcripts(name):
        options = "--model", whisper_tiny, "-f", "json", "--output-dir", tmp_path / name
        assert cli("whisper", folder, *options).code == 0
        loaded = [json.loads(path.read_text()) for path in sorted((tmp_path / name).iterdir())]
        return [(each["text"], each["duration"], len(each["segments"])) for each in loaded]

    expected, orders = transcripts("here"), []
    monkeypatch.setattr(WhisperModel, "reads_ahead", True)
    monkeypatch.setattr(readers, "start_readers", lambda *_: pool)
    monkeypatch.setattr(transcriber, "Order", lambda *given: orders.append(given) or Order(*given))
    assert transcripts("there") == expected
    assert len(orders) == 2
