"""A replica as Ray holds it: on the GPUs that it was given, or else on its cores."""

import copyreg
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.storage.records import Rows, ShardRows
from reslens.tasks.grading.stage import UngradedShard
from reslens.tasks.lens.fitted_file import LensFile
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.placement import Seat
from reslens.workflows.cluster.same_code import code_here, refuse_other_code

if TYPE_CHECKING:
    from reslens.tasks.replica.replica import Replica


@dataclass(frozen=True)
class ReplicaSpec:
    files: ModelFiles
    dtype: str
    threads: int
    gpus: float
    work_memory: int | None
    weight_limit: int | None = None
    # An argument, not Ray's runtime environment, which is logged and shown on the dashboard.
    hub_token: str | None = field(default=None, repr=False)
    release: str = field(default_factory=code_here)


@dataclass(frozen=True)
class Place:
    host: str  # Ray's id of it
    cards: str = ""


@dataclass(frozen=True)
class BrokenDevice:
    """What a replica answers to every shard, once its GPU has failed."""

    cause: str


class ReplicaActor:
    _replica: "Replica"
    _task: Callable[["Replica", Any], Any]
    _broken: BrokenDevice | None = None

    def __init__(self, spec: ReplicaSpec, seat: Seat | None, lens: LensFile | None) -> None:
        self._spec, self._lens = spec, lens
        self._share = seat.share if seat else spec.gpus
        self._cards = len(seat.cards) if seat else math.ceil(spec.gpus)
        if seat:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.cards)

    def placed(self) -> Place:
        """Returns once Ray has found this actor a host."""
        import ray

        cards = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return Place(ray.get_runtime_context().get_node_id(), cards)

    def load(self) -> None:
        """An InputError is the model's fault, and any other ReslensError may be this place's."""
        spec, node = self._spec, os.uname().nodename
        refuse_other_code(spec.release)
        if spec.hub_token:
            os.environ["HF_TOKEN"] = spec.hub_token

        # The driver imports this module too, and needs no torch.
        import torch

        from reslens.tasks.lens.fitted import load_lens
        from reslens.tasks.models import devices, loading
        from reslens.tasks.replica.replica import Replica

        torch.set_num_threads(spec.threads)
        tokenizer = loading.load_tokenizer(spec.files)
        try:
            device = devices.pick_device("cuda" if self._cards else "cpu")
        except InputError as error:
            raise ReslensError(f"a replica on {node} cannot use its GPU: {error}") from error
        if device != "cpu" and self._cards > 1:
            device = "auto"
        elif device != "cpu" and self._share < 1:  # Ray only counts shares
            torch.cuda.set_per_process_memory_fraction(self._share)
        try:
            model = loading.load_model(spec.files, spec.dtype, device, spec.weight_limit)
            with loading.naming(spec.files.name):
                self._replica = Replica(model, tokenizer, spec.work_memory)
            if self._lens:
                self._replica.engine.fitted = load_lens(self._lens, self._replica.engine)
        except Exception as error:
            if cause := devices.device_failure(error):
                raise ReslensError(f"a replica on {node} cannot use its GPU: {cause}") from error
            if not devices.is_out_of_memory(error):
                raise
            raise ReslensError(
                f"{spec.files.name} does not fit in the memory that is free on {node}; use a "
                "narrower --dtype or fewer --workers, or set --gpus-per-replica or --weight-memory"
            ) from error

    def begin(self, task: Callable[["Replica", Any], Any]) -> None:
        self._task = task
        self._replica.engine.paths.clear()  # they were another run's

    def score(self, shard: Any) -> Any:
        try:
            return self._broken or self._task(self._replica, shard)
        except Exception as error:
            from reslens.tasks.models.devices import device_failure

            if not (cause := device_failure(error)):
                raise
            self._broken = BrokenDevice(cause)
            return self._broken


class _Streamed:
    """Arrives as the table. Ray's own way, column by column, would limit what a driver feeds."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self._table.schema) as writer:
            writer.write_table(self._table)
        return _read_stream, (stream.getvalue(),)


def _read_stream(stream: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def _send_shard(shard: Shard) -> tuple[Any, ...]:
    sent: dict[str, Any] = vars(shard) | {"table": _Streamed(shard.table)}
    return partial(Shard, **sent), ()


def _send_rows(shard: ShardRows) -> tuple[Any, ...]:
    rows = Rows(**{name: _Streamed(table) for name, table in shard.rows.tables().items()})
    sent: dict[str, Any] = vars(shard) | {"rows": rows}
    if isinstance(shard, UngradedShard):
        sent["accepted"] = _Streamed(shard.accepted)
    return partial(type(shard), **sent), ()


copyreg.pickle(Shard, _send_shard)
copyreg.pickle(ShardRows, _send_rows)
copyreg.pickle(UngradedShard, _send_rows)
