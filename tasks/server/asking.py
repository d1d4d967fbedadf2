"""Many requests at once. A reply is stored as it arrives, and never asked for again."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

from filelock import FileLock, Timeout

from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.replies import ServerReply, add_replies, read_replies
from reslens.tasks.server.server import TOO_LONG, ChatRequest, Server

Replies = dict[str, ServerReply]  # by the hashes of their requests


def replies_to(
    requests: Sequence[ChatRequest], server: Server, database: Database | None, progress: Progress
) -> list[ServerReply]:
    """In their order. If all are stored, the server is not contacted."""
    hashes = [server.hash_of(request) for request in requests]
    distinct = dict(zip(hashes, requests, strict=True))
    replies = _stored(distinct, database)
    if len(replies) < len(distinct):
        with _asking_alone(server, database, progress):
            replies = _stored(distinct, database)  # the process before may have asked the same
            missing = {key: request for key, request in distinct.items() if key not in replies}
            progress.stage(f"asking {server}")
            for arrived in _arrivals(missing, server):
                _store(arrived, server, database)
                replies |= arrived
                progress.count(len(replies), len(distinct), 0, "replies")
    return [replies[request_hash] for request_hash in hashes]


def _stored(requests: Mapping[str, ChatRequest], database: Database | None) -> Replies:
    if database is None or not requests:
        return {}
    with database.reading(patience=None) as connection:
        return read_replies(connection, requests.keys())


def _store(replies: Replies, server: Server, database: Database | None) -> None:
    """A prompt that was too long cost nothing, and may fit once the server is started anew."""
    written = {key: reply for key, reply in replies.items() if reply.finish_reason != TOO_LONG}
    if database and written:
        with database.writing() as connection:
            add_replies(connection, server.base_url, server.model, written)


@contextmanager
def _asking_alone(server: Server, database: Database | None, progress: Progress) -> Iterator[None]:
    """Two runs on one database would each pay for the replies that both need."""
    if database is None:
        yield
        return
    name = hashlib.sha256(f"{server.base_url} {server.model}".encode()).hexdigest()[:12]
    lock = FileLock(database.lock_folder / f"server-{name}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress.stage(f"waiting for another run that asks {server}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _arrivals(requests: Mapping[str, ChatRequest], server: Server) -> Iterator[Replies]:
    """A few at a time. A request goes out only once the reply before it is dealt with.

    So a killed run loses `concurrency` replies at most. After a fault, those that are on their
    way are still waited for, since they are paid for.
    """
    from reslens.tasks.server.client import ChatClient  # it imports the optional package

    if not requests:
        return
    unsent = deque(requests)
    outcomes: SimpleQueue[tuple[str, ServerReply | BaseException]] = SimpleQueue()
    n_in_flight = 0
    fault: BaseException | None = None

    def hand_over(request_hash: str, outcome: ServerReply | BaseException) -> None:
        outcomes.put((request_hash, outcome))

    # Unlike a ThreadPoolExecutor's threads, these do not keep an interrupted process alive.
    n_threads = min(server.concurrency, len(requests))
    with closing(ChatClient(server)) as client, ThreadPool(n_threads) as pool:
        while unsent or n_in_flight:
            while unsent and n_in_flight < server.concurrency:
                request_hash = unsent.popleft()
                done = partial(hand_over, request_hash)
                request = requests[request_hash]
                pool.apply_async(client.ask, [request], callback=done, error_callback=done)
                n_in_flight += 1
            arrived = {}
            for _ in range(max(1, outcomes.qsize())):
                request_hash, outcome = outcomes.get()
                n_in_flight -= 1
                if isinstance(outcome, BaseException):
                    fault = fault or outcome
                    unsent.clear()
                else:
                    arrived[request_hash] = outcome
            if arrived:
                yield arrived
    if fault:
        raise fault
