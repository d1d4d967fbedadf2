"""Many requests at once. A reply is stored as it arrives, and never asked for again."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.replies import ServerReply, add_replies, use_replies
from reslens.tasks.chat_api.server import (
    UNANSWERED,
    ChatRequest,
    Conversation,
    FailedRequestError,
    Server,
)

if TYPE_CHECKING:
    from reslens.tasks.chat_api.client import ChatClient

Replies = dict[str, ServerReply]  # by the hashes of their requests
Failures = dict[str, FailedRequestError]
_CONTROLS = 3  # how many other prompts must fail too before the fault is the server's


@dataclass(frozen=True)
class ReplyStore:
    """Where a run's replies are kept."""

    database: Database
    run_id: str

    def use(self, request_hashes: Collection[str]) -> Replies:
        with self.database.writing() as connection:
            return use_replies(connection, self.run_id, request_hashes)

    def add(self, replies: Replies, server: Server) -> None:
        """An unanswered prompt may be answered once the server is started anew."""
        kept = {key: reply for key, reply in replies.items() if reply.finish_reason != UNANSWERED}
        if kept:
            with self.database.writing() as connection:
                add_replies(connection, server.base_url, server.model, kept)


def replies_to(
    requests: Sequence[ChatRequest],
    server: Server,
    store: ReplyStore | None,
    progress: Progress,
    control: Conversation | None = None,
) -> list[ServerReply]:
    """In their order. If all are stored, the server is not contacted.

    A request that fails while other prompts, or else `control`, succeed is `UNANSWERED`.
    """
    hashes = [server.hash_of(request) for request in requests]
    distinct = dict(zip(hashes, requests, strict=True))
    replies = store.use(distinct) if store and distinct else {}
    if len(replies) < len(distinct):
        from reslens.tasks.chat_api.client import ChatClient  # it imports the optional package

        with _asking_alone(server, store, progress), closing(ChatClient(server)) as client:
            if store:
                replies = store.use(distinct)  # the process before may have asked the same
            progress.stage(f"asking {server}")
            for arrived in _Asking(client, distinct, replies, control).arrivals():
                if store:
                    store.add(arrived, server)
                replies |= arrived
                progress.count(len(replies), len(distinct), "replies")
    return [replies[request_hash] for request_hash in hashes]


@contextmanager
def _asking_alone(server: Server, store: ReplyStore | None, progress: Progress) -> Iterator[None]:
    """Two runs on one database would each pay for the replies that both need."""
    if store is None:
        yield
        return
    name = hashlib.sha256(f"{server.base_url} {server.model}".encode()).hexdigest()[:12]
    lock = FileLock(store.database.lock_folder / f"server-{name}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress.stage(f"waiting for another run that asks {server}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _Asking:
    """Servers word their errors as they like, so whose fault a failure is takes an experiment."""

    def __init__(
        self,
        client: "ChatClient",
        requests: Mapping[str, ChatRequest],
        answered: Collection[str],
        control: Conversation | None,
    ) -> None:
        self._client, self._requests, self._control = client, requests, control
        self._unsent = deque(key for key in requests if key not in answered)
        self._answered = set(answered)

    def arrivals(self) -> Iterator[Replies]:
        while self._unsent:
            failures: Failures = {}
            yield from self._concurrently(failures)
            if failures:
                yield from self._one_by_one(failures)

    def _concurrently(self, failures: Failures) -> Iterator[Replies]:
        """Until all is sent, or as many requests have failed in a row as may be in flight.

        A request goes out only once the reply before it is dealt with, so a killed run loses
        `concurrency` replies at most. After a fault, those that are on their way are still waited
        for, since they are paid for.
        """
        outcomes: SimpleQueue[tuple[str, ServerReply | BaseException]] = SimpleQueue()
        concurrency = min(self._client.server.concurrency, len(self._unsent))
        n_in_flight = n_failed_in_a_row = 0
        fault: BaseException | None = None

        def hand_over(request_hash: str, outcome: ServerReply | BaseException) -> None:
            outcomes.put((request_hash, outcome))

        # Unlike a ThreadPoolExecutor's threads, these do not keep an interrupted process alive.
        with ThreadPool(concurrency) as pool:
            while True:
                while self._unsent and n_in_flight + n_failed_in_a_row < concurrency:
                    request_hash = self._unsent.popleft()
                    done = partial(hand_over, request_hash)
                    request = self._requests[request_hash]
                    pool.apply_async(self._client.ask, [request], {}, done, done)
                    n_in_flight += 1
                if not n_in_flight:
                    break
                arrived = {}
                for _ in range(max(1, outcomes.qsize())):
                    request_hash, outcome = outcomes.get()
                    n_in_flight -= 1
                    if isinstance(outcome, ServerReply):
                        arrived[request_hash] = outcome
                        n_failed_in_a_row = 0
                    elif isinstance(outcome, FailedRequestError):
                        failures[request_hash] = outcome
                        n_failed_in_a_row += 1
                    else:
                        fault = fault or outcome
                        self._unsent.clear()
                if arrived:
                    self._answered.update(arrived)
                    yield arrived
        if fault:
            raise fault

    def _one_by_one(self, failures: Failures) -> Iterator[Replies]:
        """Alone, a request competes with none for a rate limit.

        One that fails again, between two successes of another prompt, is itself at fault.
        """
        self._require_other_prompts_to_succeed(failures)
        lasting: Failures = {}
        for request_hash in failures:
            try:
                reply = self._client.ask(self._requests[request_hash], patiently=False)
            except FailedRequestError as failure:
                lasting[request_hash] = failure
            else:
                self._answered.add(request_hash)
                yield {request_hash: reply}
        self._require_other_prompts_to_succeed(lasting)
        yield {
            request_hash: ServerReply(f"the server fails on it: {failure}", UNANSWERED)
            for request_hash, failure in lasting.items()
        }

    def _require_other_prompts_to_succeed(self, failures: Failures) -> None:
        """At each temperature that failed, since a server may reject that too."""
        by_temperature = {self._requests[key].temperature: key for key in failures}
        for request_hash in by_temperature.values():
            failed = self._requests[request_hash]
            if not any(self._succeeds(failed._replace(turns=t)) for t in self._controls(failures)):
                raise failures[request_hash].if_all_fail

    def _controls(self, failures: Failures) -> list[Conversation]:
        """The prompts that are likeliest to succeed: answered ones, and the shortest."""
        if self._control:
            return [self._control]
        others = [key for key in (*self._answered, *self._unsent) if key not in failures]
        others.sort(key=lambda key: (key not in self._answered, _length(self._requests[key]), key))
        controls: list[Conversation] = []
        for key in others:
            if len(controls) < _CONTROLS and self._requests[key].turns not in controls:
                controls.append(self._requests[key].turns)
        return controls

    def _succeeds(self, request: ChatRequest) -> bool:
        with suppress(FailedRequestError):
            self._client.ask(request, patiently=False)
            return True
        return False


def _length(request: ChatRequest) -> int:
    return sum(len(turn["content"] or "") for turn in request.turns)
