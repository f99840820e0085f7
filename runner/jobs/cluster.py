"""Running a batch on Ray. Workers read and transcribe; this process writes every output."""

import os
import warnings
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.backends import list_backends
from runner.errors import BackendError, RunnerWarning
from runner.jobs.batch import Batch
from runner.jobs.outputs import Output
from runner.jobs.ray_session import ray_session
from runner.jobs.worker import Report, Worker
from runner.transcripts.segments import Update

_GPU_BACKENDS = ("cuda", "metal")
_RETRIES = 3  # of a window whose worker died; then its recording has failed
_MAX_DEFAULT_THREADS = 4  # few threads a worker waste least time; many workers need most memory
_PATIENCE = 60  # seconds without any worker, before saying so


class RemoteWorker:
    """A Ray actor. Each call names its place, so Ray can repeat it on a restarted actor."""

    def __init__(self, loading: dict[str, Any], decoding: dict[str, Any], folder: str) -> None:
        with suppress(OSError):  # relative paths mean what they mean to the user
            os.chdir(folder)
        self._worker = Worker(loading, decoding, recordings=1)
        self._steps: Generator[Report, None, None] | None = None
        self._place: tuple[str, dict[str, Any]] | None = None
        # For good, since a thread that reads ahead may warn between two calls.
        self._caught = warnings.catch_warnings(record=True).__enter__()
        warnings.simplefilter("always", RunnerWarning)

    def load(self) -> tuple[None, list[str]]:
        self._worker.load()
        return None, self._take_warnings()

    def step(self, source: str, resume: dict[str, Any] | None) -> tuple[Report, list[str]]:
        """The step after `resume`, and the warnings since the last."""
        if self._steps is None or self._place != (source, resume):
            if self._steps:
                self._steps.close()
            self._steps = self._worker.steps(source, resume)
        self._place = None
        step = next(self._steps)
        if isinstance(step, Update):
            self._place = source, step.resume
        return step, self._take_warnings()

    def _take_warnings(self) -> list[str]:
        return [str(self._caught.pop(0).message) for _ in range(len(self._caught))]


def run_on_ray(batch: Batch, address: str, workers: int | None) -> None:
    first = batch.take()
    if first is None:
        return
    loading = batch.settings.loading
    cpus = workers * (loading["threads"] or 1) if workers else None
    gpus = _local_gpus(loading["backend"]) if address == "local" else None
    with ray_session(address, cpus, gpus):
        _drive(batch, first, _start_workers(batch, workers))


def _local_gpus(backend: str) -> int | None:
    """None lets Ray count them. One that no backend here can use must not attract the workers."""
    present = {status.name for status in list_backends() if status.available}
    usable = present.intersection(_GPU_BACKENDS if backend == "auto" else [backend])
    return None if "cuda" in usable else int("metal" in usable)


def _start_workers(batch: Batch, workers: int | None) -> list[Any]:
    """One for each GPU, or else as many as the cores hold."""
    import ray

    loading = batch.settings.loading
    listed = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in listed if node["Alive"]]
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    threads = loading["threads"] or max(min(min(cores) // 2, _MAX_DEFAULT_THREADS), 1)
    if loading["backend"] in _GPU_BACKENDS or (loading["backend"] == "auto" and gpus):
        if not gpus and not workers:
            raise BackendError(f"backend {loading['backend']} needs a GPU, and this Ray has none")
        needs, room = {"num_gpus": 1, "num_cpus": 0}, gpus
    else:
        if workers and not loading["threads"]:
            threads = max(min(threads, sum(cores) // workers), 1)
        reserved = min(threads, max(cores))
        needs, room = {"num_cpus": reserved}, sum(count // reserved for count in cores)
    actor: Any = ray.remote(RemoteWorker)
    actor = actor.options(max_restarts=-1, max_task_retries=_RETRIES, **needs)
    arguments = loading | {"threads": threads}, batch.settings.decoding, str(Path.cwd())
    return [actor.remote(*arguments) for _ in range(min(workers or room, len(batch.waiting) + 1))]


def _drive(batch: Batch, first: Output, actors: list[Any]) -> None:
    import ray

    # Each worker has one call under way: for a job's next step, or, with no job, to load the model.
    calls: dict[Any, tuple[Any, Output | None]] = {a.load.remote(): (a, None) for a in actors}
    upcoming: Output | None = first
    said: set[str] = set()

    def result(call: Any) -> Any:
        try:
            value, messages = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()
            raise BackendError(f"Ray lost the worker for good: {reason[-1]}") from error
        for message in messages:
            if message not in said:
                said.add(message)
                warnings.warn(message, RunnerWarning, stacklevel=1)
        return value

    while upcoming or any(output for _, output in calls.values()):
        ready, _ = ray.wait(list(calls), timeout=_PATIENCE)
        if not ready:
            if not any(output for _, output in calls.values()):
                warnings.warn("waiting for a Ray worker to be ready", RunnerWarning, stacklevel=1)
            continue
        actor, output = calls.pop(ready[0])
        if output is None:
            result(ready[0])
            batch.model_is_ready()
        else:
            with batch.guard(output):
                batch.record(output, result(ready[0]))
        if output is None or not batch.is_open(output):
            output, upcoming = upcoming, batch.take()
        if output is None:
            ray.kill(actor)  # makes room for one whose own machine is gone
        else:
            resume = output.last.resume if output.last else None
            calls[actor.step.remote(output.job.source, resume)] = actor, output
