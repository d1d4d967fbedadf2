"""The lens from Python, in this process, without Ray or a database."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.options import Settings, dtype_name, generation_settings, work_memory_bytes
from reslens.generation import Generation
from reslens.tasks.detector.detector import DetectorLike, as_detector, check_detector
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.workflows.local import InProcessModel


class Lens:
    """A causal language model whose prediction can be read after every layer.

    Give a hub id or a folder, or a model and tokenizer that you have loaded, which are used as
    they are and left unchanged. `work_memory` is the megabytes to use beyond the weights.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        dtype: Any = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        work_memory: int | None = None,
    ) -> None:
        memory = work_memory_bytes(work_memory)
        if isinstance(model, str | os.PathLike):
            if tokenizer is not None:
                raise InputError("give a tokenizer only with a model that you have loaded")
            files = locate_model(model, revision, trust_remote_code)
            self._model = InProcessModel.load(
                files, dtype_name(dtype), device and str(device), memory
            )
            return
        if tokenizer is None:
            raise InputError("a loaded model needs its tokenizer: Lens(model, tokenizer)")
        if revision or dtype or device:
            raise InputError("revision, dtype and device are for a model that Lens loads itself")
        name = model.name_or_path or type(model).__name__
        commit = getattr(model.config, "_commit_hash", None) or ""
        self._model = InProcessModel(
            ModelFiles(name, name, commit, False), model, tokenizer, memory
        )

    def trace(
        self,
        prompts: str | Iterable[str],
        answers: Iterable[str | Sequence[str]] | None = None,
        *,
        bos: bool = True,
        template: str | None = None,
        chat: bool = False,
    ) -> pa.Table:
        """Every layer's reading of each prompt's next token: the `layers` view, less `run_id`.

        `example_id` is the prompt's index. `answers` fills in `expected_cross_entropy`. A prompt
        that cannot be read, being empty or too long, is left out with a warning.
        """
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not all(isinstance(text, str) for text in texts):
            raise InputError("every prompt must be a string")
        accepted = None
        if answers is not None:
            given = [answers] if isinstance(answers, str) else answers
            accepted = [_accepted(own) for own in given]
            if len(accepted) != len(texts):
                raise InputError(f"{len(texts)} prompts have {len(accepted)} answers")
        return self._model.trace(texts, accepted, Settings(template=template, chat=chat, bos=bos))

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int = 64,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        text: str | None = None,
        bos: bool = True,
        template: str | None = None,
        chat: bool = False,
        detector: DetectorLike = None,
    ) -> Generation:
        """Continue `prompt`, or score the given continuation `text`, reading every layer.

        Decoding is greedy unless `temperature`, `top_p` or `seed` is given.
        """
        if not isinstance(prompt, str) or not isinstance(text, str | None):
            raise InputError("generate takes one prompt, as a string, and likewise one text")
        settings = generation_settings(
            temperature,
            top_p,
            seed,
            max_new_tokens=max_new_tokens,
            text=text,
            bos=bos,
            template=template,
            chat=chat,
        )
        model, checked = self._model, as_detector(detector)
        check_detector(
            checked, model.describe(prompt, settings), partial(warnings.warn, stacklevel=3)
        )
        return Generation(model.generate(prompt, settings, checked))


def _accepted(given: Any) -> list[str]:
    answers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(answer, str) for answer in answers):
        raise InputError(f"every answer must be a string or a list of strings, unlike {given!r}")
    return answers
