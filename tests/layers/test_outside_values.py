import jax
import numpy as np
import pytest

from jaxdsa._src.models.families import family_and_fields
from jaxdsa.nnx import load_layer
from tests.layers.support import by_name
from tests.support import DATA, assert_close, golden, segments

SELECTING = ["v32", "v32_packed", "glm_dsa", "v4_csa", "v4_csa_packed"]
every_case = pytest.mark.parametrize("case", [*SELECTING, "v4_window", "v4_hca", "v4_hca_packed"])


def inputs(case):
    """The stored values, their segment ids, and their selections as rows."""
    data = golden(case)
    lengths = np.diff(data["cu_seqlens"])
    ids = segments(*[lengths] * len(data["input"]))
    if case not in SELECTING:
        return data, ids, None
    rows = lengths // (4 if case.startswith("v4") else 1)
    first_row = (np.cumsum(rows) - rows)[ids - 1][..., None]
    return data, ids, np.where(data["topk_indices"] >= 0, data["topk_indices"] + first_row, -1)


def stored_gradients(data, kind, ours):
    """What is not stored is exactly zero."""
    gradients = {}
    family, _ = family_and_fields(
        {"model_type": "deepseek_v4" if "sinks" in ours else "deepseek_v32"}
    )
    for stored in family.attention_tensors(None, ours):
        key = f"{kind}/model.layers.0.self_attn.{stored.names[0]}"
        tensor = data.get(key, np.zeros(stored.shape(ours)))
        gradients |= {name: stored.part(name, tensor, ours) for name in stored.parameters}
    return gradients


def check_output(layer, data, tolerance, **arguments):
    def objective(layer, x):
        y, aux = layer(x, **arguments)
        return (y * data["cotangent"]).sum(), (y, aux.indices)

    (d_layer, d_x), (y, indices) = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(
        layer, data["input"]
    )
    want = data["output"], data["grad/input"], stored_gradients(data, "grad", by_name(d_layer))
    assert_close((y, d_x, by_name(d_layer)), want, tolerance)
    return indices


@every_case
def test_output_selection_and_gradients(case):
    data, ids, rows = inputs(case)
    indices = check_output(load_layer(DATA / case), data, 2e-5, segment_ids=ids)
    np.testing.assert_array_equal(indices, rows)


@pytest.mark.gpu
@every_case
def test_kernels_with_the_stored_selection(case):
    data, ids, rows = inputs(case)
    layer = load_layer(DATA / case, dtype="float16", implementation="mosaic_gpu")
    # Ten roundings to float16 lie between the input and a gradient.
    check_output(
        layer, data, 10 * 2**-11, segment_ids=ids, indices=rows, positions=data["positions"]
    )


@pytest.mark.parametrize(("stage", "kind"), [("sparse", "loss_sparse"), ("warmup", "loss_dense")])
@pytest.mark.parametrize("case", SELECTING)
def test_the_loss_moves_only_the_indexer(case, stage, kind):
    data, ids, _ = inputs(case)
    layer = load_layer(DATA / case)
    layer.stage = stage
    mean = jax.value_and_grad(
        lambda layer, x: layer(x, segment_ids=ids)[1].indexer_loss.mean(), (0, 1)
    )
    loss, (d_layer, d_x) = jax.jit(mean)(layer, data["input"])
    want = data[kind], stored_gradients(data, f"{kind}_grad", by_name(d_layer))
    assert_close((loss, by_name(d_layer)), want, 2e-5)
    assert not d_x.any()
