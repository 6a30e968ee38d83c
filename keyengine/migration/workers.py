"""Processes that scan and copy beside the runner. They write no record, and end when it does."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from keyengine.errors import MigrationError
from keyengine.migration.survey import Survey, Totals
from keyengine.stores import Store

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_JOBS_A_PROCESS = 2  # one to do, and one waiting

# In a worker: what it inherited from the runner.
_store: Store
_survey: Survey
_is_cancelled: Callable[[], bool]


def _become_worker(store: Store, survey: Survey, is_cancelled: Callable[[], bool]) -> None:
    global _store, _survey, _is_cancelled
    _store = store
    _survey = survey
    _is_cancelled = is_cancelled
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_runner, daemon=True).start()


def _end_with_runner() -> None:
    runner = multiprocessing.parent_process()
    assert runner is not None
    runner.join()
    os._exit(1)


def _run(task: Callable[[Store, Any], Any], pickled_job: bytes) -> Any:
    return task(_store, pickle.loads(pickled_job))


def _fill_survey() -> Totals:
    return _survey.fill(_store, _is_cancelled)


class Workers:
    """Until `start`, and where there can be no others, this process does the work.

    They are forked, so they hold the store's lock too: no other runner can begin while one of
    them still copies.
    """

    def __init__(self, store: Store, processes: int) -> None:
        self._store = store
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        self._processes = processes if can_fork and store.reopener() is not None else 1
        self._pool: ProcessPoolExecutor | None = None
        self._cancel: Callable[[], None] = lambda: None
        self._scan: Future[Totals] | None = None

    def start(self, survey: Survey, *, fill: bool) -> None:
        """With `fill`, a worker begins to scan the store into `survey`."""
        if self._processes < 2 or self._pool is not None:
            return
        context = multiprocessing.get_context("fork")
        try:
            cancelled = context.Event()
        except (OSError, ImportError):
            return  # a system with no shared memory
        self._cancel = cancelled.set
        inherited = (self._store, survey, cancelled.is_set)
        self._pool = ProcessPoolExecutor(self._processes, context, _become_worker, inherited)
        if fill:
            self._scan = self._pool.submit(_fill_survey)

    def finish(self, survey: Survey) -> None:
        """Wait for the scan that `start` began, or else do it."""
        scan = self._scan
        self._scan = None
        survey.totals = survey.fill(self._store) if scan is None else _result(scan)

    def map(
        self, task: Callable[[Store, _Job], _Result], jobs: Iterable[_Job], bytes_ahead: int = 0
    ) -> Iterator[_Result]:
        """The results, in order. A few jobs are taken ahead, or more up to `bytes_ahead`."""
        if self._pool is None:
            yield from (task(self._store, job) for job in jobs)
            return
        running: deque[Future[_Result]] = deque()
        for job in jobs:
            pickled = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)  # smaller while it waits
            try:
                running.append(self._pool.submit(_run, task, pickled))
            except BrokenExecutor:
                raise _died() from None
            most = max(self._processes * _JOBS_A_PROCESS, bytes_ahead // len(pickled))
            while running and (len(running) >= most or running[0].done()):
                yield _result(running.popleft())
        yield from map(_result, running)

    def close(self) -> None:
        if self._pool is not None:
            self._cancel()
            self._pool.shutdown(cancel_futures=True)


def _result(future: Future[_Result]) -> _Result:
    try:
        return future.result()
    except BrokenExecutor:
        raise _died() from None


def _died() -> MigrationError:
    return MigrationError("a worker process was killed; nothing is lost, so run the command again")
