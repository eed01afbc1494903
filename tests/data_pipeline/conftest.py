import functools

import pytest

from jaxdsa.data import prepare_data
from tests.data_pipeline.support import Letters, save


@pytest.fixture
def prepare(tmp_path):
    return functools.partial(prepare_data, cache=tmp_path / "cache")


@pytest.fixture
def prepare_rows(tmp_path, prepare):
    """From lists of rows, as JSON Lines."""

    def prepared(rows, held_out=None, tokenizer=None, **options):
        files = save(tmp_path / "train.jsonl", rows)
        evaluated = save(tmp_path / "other.jsonl", held_out) if held_out else ()
        return prepare(files, tokenizer or Letters(), held_out=evaluated, **options)

    return prepared
