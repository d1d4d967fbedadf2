"""What servers have replied. It was paid for, so it belongs to no run and outlives each."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import pyarrow as pa

from reslens.storage.database import Connection


class ServerReply(NamedTuple):
    text: str  # after its thought in <think> tags, if the server sent that apart
    finish_reason: str


def read_replies(connection: Connection, request_hashes: Collection[str]) -> dict[str, ServerReply]:
    """Those that are stored, by their requests' hashes."""
    wanted = pa.table({"request_hash": pa.array(list(request_hashes), pa.string())})
    connection.register("wanted", wanted)
    rows = connection.execute(
        "SELECT request_hash, text, finish_reason "
        "FROM stored_replies SEMI JOIN wanted USING (request_hash)"
    ).fetchall()
    return {request_hash: ServerReply(text, reason) for request_hash, text, reason in rows}


def add_replies(
    connection: Connection, server: str, model: str, replies: Mapping[str, ServerReply]
) -> None:
    rows = [
        {"request_hash": request_hash, "server": server, "model": model, **reply._asdict()}
        for request_hash, reply in replies.items()
    ]
    connection.register("arrived", pa.Table.from_pylist(rows))
    connection.execute("INSERT INTO stored_replies BY NAME FROM arrived")


def merge_replies(connection: Connection) -> None:
    """From the catalog `other`."""
    connection.execute(
        "INSERT INTO stored_replies BY NAME "
        "FROM other.stored_replies ANTI JOIN stored_replies AS here USING (request_hash)"
    )
