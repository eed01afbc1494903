"""Benchmarks that reach into the package, at sizes for a CPU. Their figures need a GPU."""

import jax
import numpy as np
import pytest

from benchmarks.common.measuring import Compiler
from benchmarks.common.published_models import fresh_model
from benchmarks.models import steps
from benchmarks.operations import trained_indices
from benchmarks.scaling import one_rank


def test_one_ranks_stand_ins_give_the_true_gradients(monkeypatch, capsys):
    """The benchmark checks each exchange against the formula before it reports a time."""
    monkeypatch.setattr(one_rank, "SHARD", 16)
    monkeypatch.setattr(one_rank, "TOKENS", 16 * one_rank.RANKS)
    monkeypatch.setattr(one_rank, "milliseconds", lambda *_: 0)
    with Compiler() as compiler:
        programs = {x: one_rank.compile_attention(compiler, x) for x in ("ring", "streaming")}
    one_rank.time_attention(programs)
    assert capsys.readouterr().out.count("sparse_mla") == 2


def test_the_last_layers_selection_is_read():
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 2}
    model = jax.eval_shape(lambda: fresh_model("glm-5", small))
    indices = trained_indices.last_indices.eval_shape(model, np.zeros((1, 4096), np.int32))
    assert indices.shape == (1, 4096, trained_indices.TOPK)


def test_a_row_of_chats_ends_each_with_its_answer():
    row = steps.random_row(steps.JOBS["lora-chats"], document=2048, seed=0)
    assert len(set(row.segment_ids)) > 1
    for chat in set(row.segment_ids):
        trained = row.trained[row.segment_ids == chat]
        assert trained.mean() == pytest.approx(1 / 3, abs=0.02)
        assert (np.sort(trained) == trained).all()
