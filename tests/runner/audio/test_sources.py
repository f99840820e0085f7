import gzip
import io
import socket
import tracemalloc

import numpy as np
import pytest

import runner
from runner.audio import open_audio
from support.media import (
    CONTAINERS,
    HELLO,
    UNKNOWN,
    Trickle,
    chirp,
    encoded,
    fed,
    murmur,
    read,
    sound_file,
    wav,
)

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")


@pytest.mark.parametrize("size", [UNKNOWN, 0, 0x7FFFF000, 0x80000000])
def test_a_wav_of_unknown_length_gives_the_same_samples_from_every_kind_of_pipe(tmp_path, size):
    stereo = np.stack([chirp(rate=44100), -0.7 * chirp(rate=44100)], axis=1)
    wanted, data = read(io.BytesIO(wav(stereo, 44100))), wav(stereo, 44100, size)
    with fed(data, tmp_path / "fifo") as fifo, fed(data) as substitution:
        for source in (io.BytesIO(data), Trickle(data), Trickle(data, 99), fifo, substitution):
            np.testing.assert_array_equal(read(source), wanted)


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (48000, 2)])
def test_a_live_pipe_is_held_back_by_under_a_fifth_of_a_second(rate, channels):
    pipe = Trickle(wav(np.outer(chirp(rate=rate), np.ones(channels)), rate, UNKNOWN), most=640)
    given = 0
    with open_audio(pipe) as audio:
        assert (audio.duration, audio.rereadable) == (None, False)
        for block in audio:
            assert pipe.taken / (2 * channels * rate) - given / 16000 < 0.2
            given += len(block)
    assert given == 32000


def test_memory_does_not_grow_with_length():
    def peak(seconds):
        data = io.BytesIO(wav(np.zeros((48000 * seconds, 2)), 48000))
        tracemalloc.start()
        with open_audio(data) as audio:
            assert sum(map(len, audio)) == 16000 * seconds
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) < 1.15 * peak(6)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), *CONTAINERS[::7]])
def test_a_file_can_be_read_again_and_a_pipe_cannot(tmp_path, container, codec):
    data = encoded(chirp(rate=48000), container, codec)
    (path := tmp_path / "a").write_bytes(data)
    with path.open("rb") as file, open_audio(file) as audio:
        assert (audio.name, audio.rereadable) == (str(path), True)
        assert audio.duration == pytest.approx(2, abs=0.05)
        next(iter(audio))
        np.testing.assert_array_equal(np.concatenate(list(audio)), read(path))
    with open_audio(Trickle(wav(chirp()))) as audio:
        list(audio)
        with pytest.raises(runner.InputError, match="only once"):
            list(audio)


def test_a_file_object_is_read_from_where_it_stands_and_left_open(tmp_path):
    data = sound_file(chirp(), 16000, "FLAC")
    (tmp_path / "a").write_bytes(b"prefix" + data)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"prefix" + data))
    for opener, name in ((open, "a"), (gzip.open, "a.gz")):
        with opener(tmp_path / name, "rb") as file:
            file.read(6)
            np.testing.assert_array_equal(read(file), read(io.BytesIO(data)))
            assert not file.closed


@pytest.mark.parametrize(
    "source", [np.zeros((2, 16000)), np.zeros(9, complex), np.zeros(()), b"RIFF", io.StringIO("x")]
)
def test_a_source_of_the_wrong_kind_is_a_usage_error(source):
    with pytest.raises(runner.UsageError, match="must be"):
        open_audio(source)


def test_no_other_file_or_url_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encoded(chirp(rate=48000), "mp3", "libmp3lame"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n".format
        lists = {
            "a.ffconcat": "ffconcat version 1.0\nfile private.mp3\n",
            "b.m3u8": playlist(tmp_path / "private.mp3"),
            "c.m3u8": playlist(url),
        }
        sources = [url, "concat:private.mp3|private.mp3", "file:private.mp3"]
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            sources += [name, io.BytesIO(text.encode()), Trickle(text.encode())]
        for source in sources:
            with pytest.raises(runner.InputError):
                read(source)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_ctrl_c_while_a_decoder_waits_on_a_pipe_is_not_taken_for_the_end():
    class Interrupted(Trickle):
        def read(self, count):
            if self.taken > len(self.data) // 2:
                raise KeyboardInterrupt
            return super().read(count)

    with pytest.raises(KeyboardInterrupt):
        read(Interrupted(encoded(chirp(8, 48000), "ogg", "libopus")))


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("adts", "aac")]
)
def test_two_reads_of_a_file_do_not_disturb_each_other(tmp_path, container, codec):
    (path := tmp_path / "a").write_bytes(encoded(murmur(9, 48000), container, codec))
    with open_audio(path) as audio:
        (ahead,), found = audio.streams(), []
        next(ahead)
        for block in audio.streams()[0]:
            found.append(block.samples)
            next(ahead, None)
    np.testing.assert_array_equal(np.concatenate(found), read(path))


def test_a_closed_recording_cannot_be_read():
    with open_audio(HELLO) as audio:
        pass
    with pytest.raises(runner.InputError, match="closed"):
        audio.streams()
