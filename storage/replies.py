"""What servers have replied. It was paid for, so it is kept for as long as any run uses it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import pyarrow as pa

from reslens.storage.database import Connection


class ServerReply(NamedTuple):
    text: str  # after its thought in <think> tags, if the server sent that apart
    finish_reason: str


def use_replies(
    connection: Connection, run_id: str, request_hashes: Collection[str]
) -> dict[str, ServerReply]:
    """Note that the run uses these requests' replies, and return those that are stored."""
    wanted = pa.table({"request_hash": pa.array(list(request_hashes), pa.string())})
    connection.register("wanted", wanted)
    connection.execute(
        "INSERT INTO stored_reply_uses (run_id, request_hash) SELECT ?, request_hash FROM wanted "
        "EXCEPT SELECT run_id, request_hash FROM stored_reply_uses",
        [run_id],
    )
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


def forget_replies(connection: Connection, run_id: str) -> None:
    """Those that no run uses, now that this one is gone.

    Where no use of a reply is recorded, each run that names its model may be using it.
    """
    connection.execute(
        """DELETE FROM stored_replies
           WHERE request_hash NOT IN (SELECT request_hash FROM stored_reply_uses WHERE run_id != $1)
           AND (request_hash IN (SELECT request_hash FROM stored_reply_uses) OR NOT EXISTS (
               FROM stored_runs WHERE stored_replies.model
               IN ((settings ->> 'server_model'), (settings ->> 'judge_model'))))""",
        [run_id],
    )
    connection.execute("DELETE FROM stored_reply_uses WHERE run_id = ?", [run_id])


def merge_replies(connection: Connection) -> None:
    """From the catalog `other`."""
    connection.execute(
        """INSERT INTO stored_replies BY NAME
           FROM other.stored_replies ANTI JOIN stored_replies AS here USING (request_hash);
           INSERT INTO stored_reply_uses BY NAME
           FROM other.stored_reply_uses
           ANTI JOIN stored_reply_uses AS here USING (run_id, request_hash)"""
    )
