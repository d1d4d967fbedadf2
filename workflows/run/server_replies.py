"""`--server`: a run's replies and samples are fetched before its model is loaded to read them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from reslens.core.options import Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.replies import ServerReply
from reslens.tasks.chat_api.asking import ReplyStore, replies_to
from reslens.tasks.chat_api.server import REFUSED, UNANSWERED, ChatRequest, Server
from reslens.tasks.data.example import Example, examples_of, examples_table
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.reply_form import ReplyForm
from reslens.tasks.prompts.turns import Turns
from reslens.workflows.job.job import Job

_BATCH_ROWS = 256
# vLLM, SGLang and llama.cpp know `chat_template_kwargs`, and Ollama and OpenAI `reasoning_effort`.
_THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
# Servers take these from the model's generation_config.json, or have defaults of their own.
_NO_PENALTY = {"repetition_penalty": 1}
_UNTRUNCATED = {"top_p": 1, "top_k": -1, "min_p": 0}
_STILL_THINKING = (
    "the server's model was still thinking, which needs --thinking: the server does not let it be "
    "turned off"
)


def with_server_replies(
    job: Job, done: Collection[int], database: Database, progress: Progress
) -> Job:
    """The job with a given answer, and its samples, in each example that is left to score."""
    options = job.options
    server = Server(str(options.server), str(options.server_model), options.server_concurrency)
    questions = list(_readable_examples(job, done))
    requests = []
    for example in questions:
        requests += _requests(
            job.encoder.conversation(example), options, job.method.decoding.max_tokens
        )
    replies = iter(replies_to(requests, server, ReplyStore(database, job.info.run_id), progress))

    examples = {example.example_id: example for example in examples_of(job.data.table)}
    for example in questions:
        reply, *samples = islice(replies, 1 + options.samples)
        examples[example.example_id] = _answered(example, reply, samples, options.thinking)
    return replace(job, data=replace(job.data, table=examples_table(examples.values())))


def _readable_examples(job: Job, done: Collection[int]) -> Iterator[Example]:
    """No reply is paid for where the prompt alone makes the reading model skip the example."""
    for batch in job.data.table.to_batches(_BATCH_ROWS):
        left = [example for example in examples_of(batch) if example.example_id not in done]
        for result in job.encoder.encode(left):
            if isinstance(result, Encoded):
                yield result.example


def _requests(turns: Turns, options: Options, max_tokens: int) -> list[ChatRequest]:
    """The reply's, then one for each sample: many servers ignore a request for several."""
    optional = _NO_PENALTY | (_THINKING if options.thinking else _NO_THINKING)
    reply = ChatRequest(
        turns, max_tokens, optional=optional, limit_is_optional=not options.max_new_tokens
    )
    temperature = float(options.sample_temperature)
    sampled = reply._replace(temperature=temperature, optional=optional | _UNTRUNCATED)
    return [reply, *(sampled._replace(sample=number) for number in range(options.samples))]


def _answered(
    example: Example, reply: ServerReply, samples: Sequence[ServerReply], may_think: bool
) -> Example:
    if reply.finish_reason == UNANSWERED:
        return replace(example, skip_reason=reply.text)
    if not may_think and _ended_while_thinking(reply):
        return replace(example, skip_reason=_STILL_THINKING)
    texts = ["" if sample.finish_reason == UNANSWERED else sample.text for sample in samples]
    return replace(example, response=reply.text, finish_reason=reply.finish_reason, samples=texts)


def _ended_while_thinking(reply: ServerReply) -> bool:
    """A server that hides the thought sends nothing, and says that the tokens are used up."""
    _, answer, thought = ReplyForm().split(reply.text)
    if answer.strip() or reply.finish_reason == REFUSED:
        return False
    return bool(thought.strip()) or reply.finish_reason == "length"
