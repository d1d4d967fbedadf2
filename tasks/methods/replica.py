"""One copy of a model that turns shards into rows. Ray wraps it from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from reslens.storage.records import Rows
from reslens.tasks.forward.sizes import MEGABYTE
from reslens.tasks.forward.stepping import Stepper
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.methods import extras
from reslens.tasks.methods.answers import graded_rows
from reslens.tasks.methods.meaning import Entailment, Same, by_rules
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.reader import Reader
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.sharding import Shard
from reslens.tasks.prompts.token_text import TokenText

Watch = Callable[[Rows], None] | None
_LEAST_MEMORY = MEGABYTE


class Replica:
    def __init__(self, model: Any, tokenizer: Any, work_memory: int | None = None) -> None:
        self.model, self.tokenizer = model, tokenizer
        with self.evaluating():
            self.engine = Engine(model, work_memory)
        self.stepper = Stepper(self.engine)
        self._judges: dict[ModelFiles, Same] = {}
        self.text = TokenText(tokenizer)
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = configured if isinstance(configured, list) else [configured]
        self.end_tokens = {token for token in (*ends, tokenizer.eos_token_id) if token is not None}

    def forget_preamble(self) -> None:
        self.engine.forget_preamble()
        self.stepper.forget_preamble()

    def score(self, shard: Shard, method: Method, watch: Watch = None) -> Rows:
        """Rows that account for every example of the shard, as scored or as skipped."""
        rows = self._within_memory(shard, method, watch)
        missing = shard.without(set(rows.example_ids)) if rows else shard
        if rows and not len(missing):
            return rows
        if len(shard) == 1:
            out_of_memory = "the model runs out of memory on this example alone"
            reason = overflow_message(self.engine.stack.dtype) if rows else out_of_memory
            return Rows(skipped=shard.skip(reason))
        # One prompt's NaN spreads through a pack, masks or not, so the others get a try alone.
        singles = [self.score(missing.take([at]), method) for at in range(len(missing))]
        return Rows.concat([rows or Rows(), *singles])

    def _within_memory(self, shard: Shard, method: Method, watch: Watch) -> Rows | None:
        """Halve the batch until it fits, and stay there. None if no size does."""
        engine, before = self.engine, self.engine.work_memory
        while True:
            try:
                with self.evaluating():
                    return self._rows(shard, method, watch)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            torch.cuda.empty_cache()
            watch = None  # it has seen these tokens already
            if engine.work_memory <= _LEAST_MEMORY:
                engine.work_memory = before  # the size was not the cause
                return None
            engine.work_memory //= 2

    def _rows(self, shard: Shard, method: Method, watch: Watch) -> Rows:
        """Read, then grade. Examples whose numbers are not finite are left out."""
        reader = Reader(self, shard.preamble, watch)
        answers = method.read(reader, shard.examples())
        reading = reader.reading()
        finite = reading.finite().tolist() if reading else []
        answers = [a for a in answers if all(finite[a.row(at)] for at in a.places)]
        said = [answer for answer in answers if answer.tokens]
        settings, more = method.settings, {}
        if said and not method.free_text:
            emitted = sorted({token for answer in said for token in answer.tokens})
            more["embeddings"] = extras.embeddings(self.model, emitted)
        if said and settings.probe:
            more["states"] = extras.states(reader, said)
        if said and settings.p_true:
            extras.ask_if_true(reader, method, said)
        if said and settings.samples:
            if not said[0].samples:
                method.draw(reader, said)
            more["samples"] = extras.samples(said, self._judge(method))
        return replace(graded_rows(answers, reading, self.text, method), **more)

    def embeddings(self, token_ids: list[int]) -> Rows:
        with self.evaluating():
            return Rows(embeddings=extras.embeddings(self.model, token_ids))

    def _judge(self, method: Method) -> Same:
        if method.judge is None:
            return by_rules(method.rules)
        if method.judge not in self._judges:
            self._judges = {method.judge: Entailment(method.judge, self.engine.stack.device)}
        return self._judges[method.judge]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout or gradients, leaving a caller's model as it was."""
        training = [module for module in self.model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with torch.inference_mode():
                yield
        finally:
            for module in training:
                module.training = True
