"""Threads that compute at once, each on its own device. MLX's default device is the process's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import pytest

import runner
from runner.backends import open_backend
from runner.backends.default_device import on_device
from support.media import HELLO


@pytest.fixture
def two_devices(monkeypatch):
    """MLX's handling of its default where it has a GPU, which it would refuse to set elsewhere."""
    default = [mx.Device(mx.gpu)]

    @contextmanager
    def stream(device):
        before, default[0] = default[0], device
        yield
        default[0] = before

    monkeypatch.setattr(mx, "default_device", lambda: default[0])
    monkeypatch.setattr(mx, "set_default_device", lambda device: default.__setitem__(0, device))
    monkeypatch.setattr(mx, "default_stream", lambda device: None)
    monkeypatch.setattr(mx, "stream", stream)


def defaults_seen(device):
    """Inside steps that each visit the CPU, as a kernel's check does."""
    outer, inner = set(), set()
    for _ in range(30):
        with on_device(device):
            with on_device(mx.cpu):
                time.sleep(1e-4)
                inner.add(mx.default_device().type)
            time.sleep(1e-4)
            outer.add(mx.default_device().type)
    return outer, inner


@pytest.mark.parametrize("names", ["cpu cpu", "gpu gpu", "cpu gpu", "cpu gpu cpu gpu"])
def test_no_thread_changes_anothers_device(two_devices, names):
    devices = [getattr(mx, name) for name in names.split()]
    with ThreadPoolExecutor(len(devices)) as pool:
        seen = list(pool.map(defaults_seen, devices))
    assert seen == [({device}, {mx.cpu}) for device in devices]
    assert mx.default_device().type == mx.gpu


def test_threads_on_the_cpu_compute_at_once():
    backend, both = open_backend("cpu"), threading.Barrier(2, timeout=60)

    def meet(_):
        with backend.active():
            return both.wait()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(meet, range(2))) == [0, 1]


def test_a_thread_that_fails_gives_up_its_turn(two_devices):
    with pytest.raises(KeyboardInterrupt), on_device(mx.cpu):
        raise KeyboardInterrupt
    assert mx.default_device().type == mx.gpu
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(defaults_seen, mx.gpu).result(60) == ({mx.gpu}, {mx.cpu})


def test_models_first_used_in_threads_at_once_give_what_they_give_alone(
    backend_name, random_folder
):
    def write(backend):
        model = runner.load_rwkv("demo", backend=backend, precision="float32")
        return model.generate("It was", max_tokens=20, temperature=0).read()

    def transcribe(backend):
        model = runner.load_whisper(random_folder, backend=backend, precision="float32")
        return model.transcribe(HELLO, fallback=False).read().segments

    works = [(write, backend_name), (transcribe, backend_name), (write, "cpu")]
    with ThreadPoolExecutor(len(works)) as pool:
        together = [pool.submit(*work) for work in works]
    assert [each.result() for each in together] == [work(backend) for work, backend in works]
