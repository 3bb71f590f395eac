"""Spread work over cores and take the results in order, with little of it in memory at a time."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from golf.errors import UserError

PATIENCE_SECONDS = 600  # A batch takes well under a second.
T = TypeVar("T")
_job: Callable[..., Any]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(submit: Callable[[T], futures.Future], tasks: Iterable[T], ahead: int) -> Iterator[Any]:
    """Unlike Executor.map, this does not read all of its tasks first."""
    pending: deque[futures.Future] = deque()
    for task in tasks:
        pending.append(submit(task))
        if len(pending) > ahead:
            yield pending.popleft().result(PATIENCE_SECONDS)
    while pending:
        yield pending.popleft().result(PATIENCE_SECONDS)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(job: Callable[..., Any]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports an interrupt, once.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call(task: object, **options: object) -> Any:
    return _job(task, **options)


@contextmanager
def _processes(job: Callable[..., Any], count: int) -> Iterator[futures.Executor]:
    others = set(multiprocessing.active_children())
    # Spawned, not forked: a fork would copy torch and share any helper's pipe.
    pool = futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker, (job,))
    try:
        yield pool
    except futures.BrokenExecutor:
        raise UserError("a worker died, perhaps for lack of memory. Run again with fewer --workers to go on.") from None
    except futures.TimeoutError:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise UserError(f"the tokenizer gave no answer in {PATIENCE_SECONDS} s. Run again to go on.") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def mapper(job: Callable[..., Any], count: int, isolate: bool) -> Iterator[Callable[..., Iterator[Any]]]:
    """A function like `map` for this job. `isolate` is for a job that may hang, or installs something on first use."""
    if count == 1 and not isolate:
        yield lambda tasks, **options: map(partial(job, **options), tasks)
        return
    with _processes(job, count) as pool:

        def run(tasks: Iterator[object], **options: object) -> Iterator[Any]:
            submit = partial(pool.submit, partial(_call, **options))
            if isolate and (first := next(tasks, None)) is not None:
                yield submit(first).result(PATIENCE_SECONDS)
            yield from in_order(submit, tasks, 3 * count)

        yield run
