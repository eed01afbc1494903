"""Groups of devices sum their gradients once a step, however many micro-batches it has."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from jaxdsa._src.training import accumulation
from jaxdsa._src.training.costs.traffic import transfers
from jaxdsa._src.training.step import TrainingStep
from jaxdsa.training import Config, Reporter, train
from tests.support import exhaustive
from tests.training.sources import chats, write_rows, write_source
from tests.training.support import assert_same_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accumulation")
    config = Config(
        files=[write_rows(folder / "chats.jsonl", chats(60))],
        source=write_source(folder, "qwen3_moe"),
        seq_len=64,
        batch_size=8,
        steps=3,
        sample_tokens=0,
    )
    return config, train(config, reporter=Reporter()).metrics


@pytest.mark.parametrize(("share_of_room", "group"), [(0.25, 2), exhaustive(0, 4)])
def test_no_weight_or_gradient_leaves_its_group_within_the_loop(
    alone, monkeypatch, share_of_room, group
):
    (config, want), call = alone, TrainingStep.__call__
    monkeypatch.setattr(accumulation, "_SHARE_OF_ROOM", share_of_room)
    config = dataclasses.replace(config, dp=2, fsdp=2, cp=2, accumulate=2)
    with mock.patch.object(TrainingStep, "__call__", autospec=True, side_effect=call) as step:
        assert_same_metrics(train(config, reporter=Reporter()).metrics, want, 1e-5)
    sent = transfers(step.call_args.args[0].program.as_text())
    leaving = [x for x in sent if np.ptp(x.groups // group, axis=1).any()]
    counts = {x.times for x in leaving if any(len(array.shape) > 1 for array in x.operands)}
    assert counts == {1} and any(x.times > 1 for x in sent)
