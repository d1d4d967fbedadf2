"""Requests that wait together go through the model together, while the model still works."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from reslens.core.errors import InputError, ReslensError
from reslens.tasks.data.cell_paths import template_paths
from reslens.tasks.detector.detector import Detector
from reslens.tasks.prompts.sharding import OUT_OF_MEMORY
from reslens.workflows.service.verifier import Row, Verification

MOST_IN_A_BATCH = 16
Outcome = Verification | ReslensError
_log = logging.getLogger(__name__)


class UnavailableError(ReslensError):
    """The service is at fault and not the request, so another try may succeed."""


def trial_row(detector: Detector) -> Row:
    """A request that a working model can check."""
    text = "The museum opens at 10 am."
    row = {path.column: text for path in template_paths(detector.run_options().get("template"))}
    context = text if detector.needs_context else None
    return row | {"question": "When does it open?", "context": context, "response": text}


class Batcher:
    """One batch runs at a time, in a thread. A lone request goes at once.

    After a failure `trial` is checked. If that fails too, the model is broken.
    """

    def __init__(
        self, check: Callable[[Sequence[Row]], Sequence[Verification | InputError]], trial: Row
    ) -> None:
        self._check, self._trial = check, trial
        self._waiting: deque[tuple[Row, asyncio.Future[Outcome]]] = deque()
        self._working: asyncio.Task[None] | None = None
        self._is_broken = False

    async def __call__(self, row: Row) -> Outcome:
        """A request that is cancelled while it waits is never checked."""
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        request = (row, outcome)
        self._waiting.append(request)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        try:
            return await outcome
        except asyncio.CancelledError:
            self._waiting = deque(other for other in self._waiting if other is not request)
            raise

    async def is_healthy(self) -> bool:
        """A broken model is tried again, since no request may come while it is known as broken."""
        if self._is_broken:
            await self(self._trial)
        return not self._is_broken

    async def _work(self) -> None:
        while self._waiting:
            size = min(len(self._waiting), MOST_IN_A_BATCH)
            batch = [self._waiting.popleft() for _ in range(size)]
            outcomes = await asyncio.to_thread(self._outcomes, [row for row, _ in batch])
            for (_, awaited), outcome in zip(batch, outcomes, strict=True):
                if not awaited.cancelled():
                    awaited.set_result(outcome)

    def _outcomes(self, rows: Sequence[Row]) -> Sequence[Outcome]:
        """If a batch fails and the model works, each of its requests gets a try alone."""
        outcomes = self._attempt(rows)
        if not any(map(_is_failure, outcomes)):
            # A request that is refused may never have reached the model.
            self._is_broken &= not any(isinstance(one, Verification) for one in outcomes)
            return outcomes
        self._is_broken = _is_failure(self._attempt([self._trial])[0])
        if self._is_broken:
            broken = UnavailableError("the model fails on every request; try again")
            return [broken if _is_failure(outcome) else outcome for outcome in outcomes]
        return [
            self._attempt([row])[0] if _is_failure(outcome) and len(rows) > 1 else outcome
            for row, outcome in zip(rows, outcomes, strict=True)
        ]

    def _attempt(self, rows: Sequence[Row]) -> Sequence[Outcome]:
        no_memory = UnavailableError("the model ran out of memory; try again")
        try:
            outcomes = self._check(rows)
        except Exception as error:
            from reslens.tasks.models.devices import is_out_of_memory  # it imports torch

            # Without its message, which may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with %s at\n%s", type(error).__name__, frames)
            failure = ReslensError(f"the check failed with {type(error).__name__}")
            return [no_memory if is_out_of_memory(error) else failure] * len(rows)
        return [no_memory if _lacked_memory(outcome) else outcome for outcome in outcomes]


def _lacked_memory(outcome: Outcome) -> bool:
    return isinstance(outcome, InputError) and str(outcome) == OUT_OF_MEMORY


def _is_failure(outcome: Outcome) -> bool:
    return not isinstance(outcome, Verification | InputError)
