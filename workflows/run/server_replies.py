"""`--server`: a run's replies and samples are fetched before its model is loaded to read them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from reslens.core.options import Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.replies import ServerReply
from reslens.tasks.data.example import Example, examples_of, examples_table
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.turns import Turns
from reslens.tasks.server.asking import replies_to
from reslens.tasks.server.server import TOO_LONG, ChatRequest, Server
from reslens.workflows.job.job import Job

_BATCH_ROWS = 256


def with_server_replies(
    job: Job, done: Collection[int], database: Database, progress: Progress
) -> Job:
    """The job with a given answer, and its samples, in each example that is left to score."""
    options = job.options
    server = Server(str(options.server), str(options.server_model), options.server_concurrency)
    questions = list(_readable_examples(job, done))
    requests = []
    for example in questions:
        requests += _requests(job.encoder.conversation(example), options)
    replies = iter(replies_to(requests, server, database, progress))

    examples = {example.example_id: example for example in examples_of(job.data.table)}
    for example in questions:
        reply, *samples = islice(replies, 1 + options.samples)
        examples[example.example_id] = _answered(example, reply, samples)
    return replace(job, data=replace(job.data, table=examples_table(examples.values())))


def _readable_examples(job: Job, done: Collection[int]) -> Iterator[Example]:
    """No reply is paid for where the prompt alone makes the reading model skip the example."""
    for batch in job.data.table.to_batches(_BATCH_ROWS):
        left = [example for example in examples_of(batch) if example.example_id not in done]
        for result in job.encoder.encode(left):
            if isinstance(result, Encoded):
                yield result.example


def _requests(turns: Turns, options: Options) -> list[ChatRequest]:
    """The reply's, then one for each sample: many servers ignore a request for several."""
    assert options.max_new_tokens
    reply = ChatRequest(turns, options.max_new_tokens)
    sampled = reply._replace(temperature=float(options.sample_temperature))
    return [reply, *(sampled._replace(sample=number) for number in range(options.samples))]


def _answered(example: Example, reply: ServerReply, samples: Sequence[ServerReply]) -> Example:
    if reply.finish_reason == TOO_LONG:
        return replace(example, skip_reason=f"too long for the server: {reply.text}")
    texts = ["" if sample.finish_reason == TOO_LONG else sample.text for sample in samples]
    return replace(example, response=reply.text, finish_reason=reply.finish_reason, samples=texts)
