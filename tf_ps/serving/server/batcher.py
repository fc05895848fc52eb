"""Runs the requests that wait as one batch. None waits for others to arrive."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import NamedTuple

from tf_ps.serving.server.metrics import Metrics
from tf_ps.serving.server.query import Answer, Query, Refusal
from tf_ps.serving.server.release import Release

logger = logging.getLogger("tf_ps")

_BATCH_ROWS = 1024  # more would hold the first request up, and gain little
_LONGEST_WAIT = 1.0  # seconds. While a request has waited longer, new ones are refused.


class _Waiting(NamedTuple):
    query: Query
    since: float
    outcome: "asyncio.Future[Answer | Refusal]"


class Batcher:
    def __init__(self, release: Callable[[], Release], lenient: bool, metrics: Metrics) -> None:
        self._release, self._lenient, self._metrics = release, lenient, metrics
        self._waiting: deque[_Waiting] = deque()
        self._running: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "tf_ps predict")

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting) and time.monotonic() > self._waiting[0].since + _LONGEST_WAIT

    async def predict(self, query: Query) -> Answer:
        waiting = _Waiting(query, time.monotonic(), asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        if isinstance(outcome := await waiting.outcome, Refusal):
            raise Refusal(str(outcome), outcome.status)
        return outcome

    async def _run(self) -> None:
        while batch := self._next_batch():
            outcomes = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._answer, [each.query for each in batch]
            )
            for each, outcome in zip(batch, outcomes, strict=True):
                if not each.outcome.done():
                    each.outcome.set_result(outcome)

    def _next_batch(self) -> list[_Waiting]:
        batch, rows = list[_Waiting](), 0
        while self._waiting and (not batch or rows + self._waiting[0].query.rows <= _BATCH_ROWS):
            if not (first := self._waiting.popleft()).outcome.cancelled():
                batch.append(first)
                rows += first.query.rows
        return batch

    def _answer(self, queries: Sequence[Query]) -> list[Answer | Refusal]:
        try:
            return list(self._together(queries))
        except Refusal as error:
            refusal = Refusal(str(error), error.status)  # without the frames, which hold a release
        except Exception as error:
            if len(queries) == 1:
                logger.exception("A prediction failed.")
            refusal = Refusal(f"The prediction failed: {error}", HTTPStatus.INTERNAL_SERVER_ERROR)
        if len(queries) == 1 or refusal.status == HTTPStatus.SERVICE_UNAVAILABLE:
            return [refusal] * len(queries)
        # In halves, until each request that is to blame stands alone.
        half = len(queries) // 2
        return self._answer(queries[:half]) + self._answer(queries[half:])

    def _together(self, queries: Sequence[Query]) -> list[Answer]:
        release = self._release()
        for query in () if self._lenient else queries:
            release.network.inputs.check_names(query)
        outputs, key_counts = release.predict(queries)
        answers, end = [], 0
        for query in queries:
            start, end = end, end + query.rows
            answers.append(Answer(release.name, {n: v[start:end] for n, v in outputs.items()}))
        self._metrics.count_batch(len(queries), end, release.network.counted, key_counts)
        return answers
