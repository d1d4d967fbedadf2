"""Short ways to load a data set in a test."""

import json

import pytest

from reslens.core.errors import InputError
from reslens.tasks.data.load import load_examples
from reslens.tasks.data.source import DataSource


def load(dataset, **options):
    return load_examples(DataSource(dataset, **options))


def pairs(dataset, **options):
    return [(row["prompt"], row["answers"]) for row in load(dataset, **options).table.to_pylist()]


def column(name, dataset, **options):
    return load(dataset, **options).table[name].to_pylist()


def extras(dataset, **options):
    return [json.loads(text) for text in column("extra", dataset, **options)]


def refused(dataset, **options):
    with pytest.raises(InputError) as caught:
        load(dataset, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
