"""Prefetch samples in a thread pool.

A DataLoader's workers are forked, and a fork copies locks without the threads that hold them. The child then deadlocks
on any lock that one of Gloo's threads held. Spawned workers would each import PyTorch and receive a copy of the
teacher. Threads have neither problem, and fetching and decoding mostly release the GIL.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_samples[T](read_jobs: Iterable[Callable[[], T]], worker_count: int, prefetch_count: int) -> Iterator[T]:
    """Yield the results of `read_jobs` in order.

    Args:
        read_jobs: Functions that each read one sample. The iterable may be infinite.
        worker_count: Threads that run the jobs. With 0, each job runs on the calling thread when its result is needed.
        prefetch_count: Maximum number of jobs that are submitted beyond the one whose result is being yielded.
    """
    if not worker_count:
        yield from (read_job() for read_job in read_jobs)
        return
    pool = ThreadPoolExecutor(worker_count, "splatwear-reader")
    pending: deque[Future[T]] = deque()
    try:
        for read_job in read_jobs:
            pending.append(pool.submit(read_job))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator on one of the pool's own threads, which cannot join itself.
        pool.shutdown(wait=False, cancel_futures=True)
