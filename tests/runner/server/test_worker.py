import asyncio
import gc
import weakref

from runner.server.protocol import ApiError
from runner.server.worker import ServerJob


def test_a_cancelled_job_is_freed_without_the_collector():
    async def cancelled():
        job = ServerJob(streamed=False)
        job.cancel()
        try:
            await anext(job.results())
        except ApiError as error:
            return weakref.ref(job), error.status

    gc.disable()
    try:
        job, status = asyncio.run(cancelled())
        assert (job(), status) == (None, 499)
    finally:
        gc.enable()
