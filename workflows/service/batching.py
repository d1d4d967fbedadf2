"""Requests that wait together go through the model together."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from reslens.core.errors import InputError, ReslensError
from reslens.workflows.service.verifier import Row, Verification

MOST_IN_A_BATCH = 16
Outcome = Verification | ReslensError
_log = logging.getLogger(__name__)


class Batcher:
    """One batch runs at a time, in a thread. A lone request goes at once."""

    def __init__(
        self, check: Callable[[Sequence[Row]], Sequence[Verification | InputError]]
    ) -> None:
        self._check = check
        self._waiting: deque[tuple[Row, asyncio.Future[Outcome]]] = deque()
        self._working: asyncio.Task[None] | None = None

    async def __call__(self, row: Row) -> Outcome:
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append((row, outcome))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        result: Outcome = await outcome
        return result

    async def _work(self) -> None:
        while self._waiting:
            size = min(len(self._waiting), MOST_IN_A_BATCH)
            batch = [self._waiting.popleft() for _ in range(size)]
            outcomes = await asyncio.to_thread(self._outcomes, [row for row, _ in batch])
            for (_, awaited), outcome in zip(batch, outcomes, strict=True):
                if not awaited.cancelled():
                    awaited.set_result(outcome)

    def _outcomes(self, rows: Sequence[Row]) -> Sequence[Outcome]:
        """If a batch fails, each of its requests gets a try alone."""
        try:
            return self._check(rows)
        except Exception as error:
            if len(rows) > 1:
                return [self._outcomes([row])[0] for row in rows]
            # Without its message, which may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with %s at\n%s", type(error).__name__, frames)
            return [ReslensError(f"the check failed with {type(error).__name__}")]
