"""A model in this process: the same shards and replica as a run's, without Ray."""

import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch

from reslens.core.errors import InputError, ReslensError
from reslens.core.options import Settings, run_identity
from reslens.storage.records import DETECTIONS, EXAMPLES, Rows, RunInfo, StoredRun, table_of
from reslens.tasks.detector.detector import Detector
from reslens.tasks.methods.replica import Replica
from reslens.tasks.models import loading
from reslens.tasks.models.blocks import vocabulary_of
from reslens.tasks.models.facts import checkpoint_dtype
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import Sharded, make_shards
from reslens.tasks.prompts.template import Template
from reslens.workflows.provenance import command_line, versions

# Gets each few tokens' `tokens` rows, and what the detector says of them.
Watcher = Callable[[pa.Table, pa.Table], None]


class InProcessModel:
    def __init__(self, files: ModelFiles, model: Any, tokenizer: Any, memory: int | None) -> None:
        self._files = files
        with loading.naming(files.name):
            self.replica = Replica(model, tokenizer, memory)

    @staticmethod
    def load(
        files: ModelFiles, dtype: str | None, device: str | None, memory: int | None
    ) -> "InProcessModel":
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device.partition(":")[0] not in ("cpu", "cuda"):
            raise InputError(f"--device {device} is neither cpu nor cuda")
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise InputError(f"--device {device}: torch finds no GPU on this machine")
        if device == "cuda" and torch.cuda.device_count() > 1:
            device = "sequential"  # the first GPU, and the next only for what does not fit
        config = loading.load_config(files)
        dtype = dtype or ("float32" if device == "cpu" else checkpoint_dtype(config))
        tokenizer = loading.load_tokenizer(files)
        return InProcessModel(files, loading.load_model(files, dtype, device), tokenizer, memory)

    def trace(
        self, prompts: Sequence[str], answers: Sequence[list[str]] | None, settings: Settings
    ) -> pa.Table:
        # Without answers, a prompt is checked as for generating one token.
        checked = settings if answers else replace(settings, kind="generate", max_new_tokens=1)
        sharded = self._shard(prompts, answers or [[]] * len(prompts), checked)
        try:
            parts = [self.replica.score(shard, settings) for shard in sharded.shards]
        finally:
            self.replica.engine.forget_preamble()  # the caller may change the model next
        rows = Rows.concat([Rows(skipped=sharded.skipped), *parts])
        if skipped := rows.skipped.sort_by("example_id").to_pylist():
            causes = "; ".join(f"{row['example_id']}: {row['reason']}" for row in skipped[:5])
            warnings.warn(f"{len(skipped)} of the prompts were skipped. {causes}", stacklevel=3)
        return rows.layers.sort_by([("example_id", "ascending"), ("layer", "ascending")])

    def generate(
        self,
        prompt: str,
        settings: Settings,
        detector: Detector | None,
        watch: Watcher | None = None,
    ) -> StoredRun:
        info = self.describe(prompt, settings)
        sharded = self._shard([prompt], [[]], settings)
        if not sharded.shards:
            raise InputError(f"cannot generate: {sharded.skipped['reason'][0]}")

        def detections(rows: Rows) -> pa.Table:
            return detector.score_tokens(rows) if detector else DETECTIONS.empty_table()

        def show(new: Rows) -> None:
            if watch:
                watch(new.tokens, detections(new))

        rows = self.replica.score(sharded.shards[0], settings, show if watch else None)
        if len(rows.skipped):
            raise ReslensError(f"cannot generate: {rows.skipped['reason'][0]}")
        return StoredRun(info, rows, detections(rows))

    def _shard(
        self, prompts: Sequence[str], answers: Sequence[list[str]], settings: Settings
    ) -> Sharded:
        rows = (
            {"example_id": at, "prompt": prompt, "answers": own, "group_id": "", "extra": "{}"}
            for at, (prompt, own) in enumerate(zip(prompts, answers, strict=True))
        )
        try:
            examples = table_of(EXAMPLES, rows)
        except (UnicodeEncodeError, pa.ArrowException) as error:
            raise InputError("prompts and answers must be strings of valid Unicode") from error
        template = None if settings.template is None else Template.parse(settings.template)
        limits = (self.replica.engine.context_length, vocabulary_of(self.replica.model))
        encoder = PromptEncoder(self.replica.tokenizer, settings, *limits, template)
        return make_shards(examples, encoder, shard_tokens=math.inf)

    def describe(self, prompt: str, settings: Settings) -> RunInfo:
        stack = self.replica.engine.stack
        dtype = str(stack.dtype).removeprefix("torch.")
        recorded = settings.recorded(dtype)
        data_hash = hashlib.sha256(prompt.encode(errors="replace")).hexdigest()
        return RunInfo(
            run_id=run_identity(self._files.revision, data_hash, recorded),
            kind="generate",
            model=self._files.name,
            model_revision=self._files.revision,
            parameters=sum(parameter.numel() for parameter in stack.model.parameters()),
            n_layers=len(stack.blocks),
            dataset="prompt",
            data_hash=data_hash,
            settings=recorded,
            command=command_line(self._files, settings, dtype, {}, [prompt]),
            versions=versions(),
            status="complete",
            examples=1,
        )
