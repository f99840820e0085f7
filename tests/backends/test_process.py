"""A program that forks, or exits while a thread computes. Each runs in a process of its own."""

import subprocess
import sys

import mlx.core as mx
import pytest

from support.media import HELLO

LOAD = """
import os, sys, threading, warnings
import runner

warnings.simplefilter("ignore")
options = {"backend": sys.argv[1], "threads": 2}
rwkv = runner.load_rwkv("demo", **options)
whisper = runner.load_whisper(sys.argv[2], **options)

def write():
    return rwkv.generate("It was", max_tokens=8, temperature=0).read()

def transcribe():
    return whisper.transcribe(sys.argv[3], fallback=False).read()
"""

FORK = """
begun = rwkv.generate("It was", max_tokens=8, temperature=0)
next(begun)
if not (child := os.fork()):
    for attempt in write, transcribe, begun.read, lambda: runner.load_rwkv("demo"):
        try:
            attempt()
        except runner.BackendError as error:
            print("spawn" in str(error))
    sys.exit(5)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), begun.read() == write())
"""

EXIT = """
def repeat(work, begun):
    while True:
        begun.set()
        work()

for work in write, transcribe:
    begun = threading.Event()
    threading.Thread(target=repeat, args=[work, begun], daemon=True).start()
    begun.wait()
threading.Event().wait(0.2)
"""


def run(program, *arguments):
    command = [sys.executable, "-X", "faulthandler", "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.returncode, done.stdout.split(), done.stderr


def test_a_child_forked_after_a_load_is_told_to_spawn_and_can_exit(backend_name, random_folder):
    expected = 0, ["True"] * 4 + ["5", "True"], ""
    assert run(LOAD + FORK, backend_name, random_folder, HELLO) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows little after a fork")
@pytest.mark.parametrize("before", ["", "runner.load_rwkv", "runner.list_backends()"])
def test_a_child_forked_before_any_load_can_load_a_model_unless_cuda_has_started(before):
    program = f"""
import os, runner, warnings
warnings.simplefilter("ignore")
{before}
if os.fork():
    os.wait()
else:
    try:
        print(len(list(runner.load_rwkv("demo").generate("It", max_tokens=3, temperature=0))))
    except runner.BackendError as error:
        print("spawn" if "spawn" in str(error) else error)
"""
    started = before and mx.cuda.is_available()
    assert run(program) == (0, ["spawn" if started else "3"], "")


def test_a_program_may_exit_while_daemon_threads_compute(backend_name, random_folder):
    pytest.importorskip("runner.backends._native")
    assert run(LOAD + EXIT, backend_name, random_folder, HELLO) == (0, [], "")


WAKE = """
import ctypes, sys, threading, time
import mlx.core as mx
from runner.backends import open_backend
from runner.backends.gpu.recording import record
from runner.backends.gpu.stock import Stock

cpu, native, asleep = open_backend("cpu"), open_backend("accelerate"), threading.Event()

def sleep(_):
    asleep.set()
    while True:
        time.sleep(0.5)

def work():
    with cpu.active():
        eval(sys.argv[1])

threading.Thread(target=work, daemon=True).start()
assert asleep.wait(60)
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(1), None)  # as CUDA takes time to end
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it uses glibc's exit handlers")
@pytest.mark.parametrize(
    "place",
    [
        "sleep(mx.compile(lambda x: x @ x)(mx.ones((2, 2))))",
        "Stock.compile(cpu, sleep)(mx.ones(2))",
        "native.compile(sleep)(mx.ones(2))",
        "record(sleep, [((2,), mx.float32)])",
    ],
)
def test_a_daemon_thread_may_wake_in_or_after_a_trace_once_python_has_ended(place):
    pytest.importorskip("runner.backends._native")
    assert run(WAKE, place) == (0, [], "")


def test_an_exit_handler_may_join_a_daemon_thread_that_has_computed():
    program = """
import atexit, threading
import runner

leaving = threading.Event()
work = lambda: (model.generate("It", max_tokens=1).read(), leaving.wait())
thread = threading.Thread(target=work, daemon=True)
atexit.register(lambda: (leaving.set(), thread.join(), print("joined")))
model = runner.load_rwkv("demo", backend="cpu")
thread.start()
"""
    assert run(program) == (0, ["joined"], "")


def test_a_thread_may_go_on_after_the_main_one_has_ended(random_folder):
    late = "threading.Timer(0.2, lambda: print(transcribe() is not None)).start()"
    assert run(LOAD + late, "auto", random_folder, HELLO) == (0, ["True"], "")


def test_listing_the_backends_and_using_a_cpu_leave_the_environment_alone():
    program = """
import os
before = dict(os.environ)
import runner
runner.list_backends()
runner.load_rwkv("demo", backend="cpu").generate("It", max_tokens=1).read()
print(*(set(os.environ.items()) ^ set(before.items())))
"""
    assert run(program) == (0, [], "")
