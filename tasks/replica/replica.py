"""One copy of a model that turns shards into rows. Ray wraps it from outside."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from reslens.storage.records import Rows
from reslens.tasks.forward.sizes import MEGABYTE
from reslens.tasks.grading.stage import UngradedShard
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.methods.method import Method
from reslens.tasks.models.devices import default_device_aside, is_out_of_memory
from reslens.tasks.passes.further_pass import Pass
from reslens.tasks.prompts.sharding import OUT_OF_MEMORY, Shard
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.busy_cores import share_busy_cores
from reslens.tasks.replica.lens_queue import Listener
from reslens.tasks.replica.model_reader import Equipment, ModelReader
from reslens.tasks.replica.rows import shard_rows

_LEAST_MEMORY = MEGABYTE
# Reading puts hooks on the model's blocks, which every thread that runs the model would set off.
_MODEL_LOCKS: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


class Replica:
    def __init__(self, model: Any, tokenizer: Any, work_memory: int | None = None) -> None:
        self.model = model
        self.text = TokenText(tokenizer)
        self.end_tokens = _end_tokens(model, tokenizer)
        unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._lock = _MODEL_LOCKS.setdefault(unwrapped, threading.RLock())
        with self.evaluating():
            self.engine = Engine(model, work_memory)
        self._equipment = Equipment(self.engine, self.text, self.end_tokens)
        if self.engine.stack.device.type == "cpu" and torch.get_num_threads() > 1:
            share_busy_cores()

    def score(
        self,
        shard: Shard,
        method: Method,
        passes: Sequence[Pass] = (),
        listener: Listener | None = None,
    ) -> UngradedShard:
        """Rows that account for every example of the shard, as scored or as skipped."""
        scored = self._score_within_memory(shard, method, passes, listener)
        missing = shard.without(set(scored.rows.example_ids)) if scored else shard
        if scored and len(missing) == 0:
            return scored
        if len(shard) == 1:
            reason = overflow_message(self.engine.stack.dtype) if scored else OUT_OF_MEMORY
            return UngradedShard(Rows(skipped=shard.skip(reason)), self._forward_paths())
        # One prompt's NaN spreads through a pack, masks or not, so the others get a try alone.
        parts = [scored] if scored else []
        for row in range(len(missing)):
            parts.append(self.score(missing.take([row]), method, passes))
        return UngradedShard.concat(parts)

    def forget_preamble(self) -> None:
        with self._lock:
            self.engine.preambles.clear()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model to this thread alone, without dropout or gradients, and left as it was."""
        with self._lock, torch.inference_mode(), default_device_aside():
            in_training = [module for module in self.model.modules() if module.training]
            for module in in_training:
                module.training = False
            try:
                yield
            finally:
                for module in in_training:
                    module.training = True

    def _score_within_memory(
        self, shard: Shard, method: Method, passes: Sequence[Pass], listener: Listener | None
    ) -> UngradedShard | None:
        """Halve the batch until it fits, and stay there. None if no size does."""
        with self.evaluating():
            engine, memory_before = self.engine, self.engine.work_memory
            while True:
                try:
                    return self._score(shard, method, passes, listener)
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                torch.cuda.empty_cache()
                listener = None  # it has seen these tokens already
                if engine.work_memory <= _LEAST_MEMORY:
                    engine.work_memory = memory_before  # the size was not the cause
                    return None
                engine.work_memory //= 2

    def _score(
        self, shard: Shard, method: Method, passes: Sequence[Pass], listener: Listener | None
    ) -> UngradedShard:
        """The method gets answers, and the passes learn more. What overflowed is left out."""
        layers = method.settings.layers_read(len(self.engine.stack.blocks))
        reader = ModelReader(self._equipment, shard.preamble, listener, layers)
        answers = method.answer(reader, shard.examples())
        answers = [answer for answer in answers if answer.trace.finite]
        with_tokens = [answer for answer in answers if answer.trace.token_ids]
        results = [further.run(reader, with_tokens) for further in passes] if with_tokens else []
        rows = shard_rows(answers, results, self.text, layers)
        return replace(rows, forward_paths=self._forward_paths())

    def _forward_paths(self) -> tuple[str, ...]:
        with self._lock:
            return tuple(sorted(self.engine.paths))


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    tokens = configured if isinstance(configured, list) else [configured]
    return {token for token in (*tokens, tokenizer.eos_token_id) if token is not None}
