"""A save keeps a small update, the bits of what did not change, and what is float32 on purpose."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdsa._src.checkpoints.tensors.rounding import round_stochastically
from jaxdsa._src.models.arrays import arrays_of
from jaxdsa.nnx import load_layer, load_model, save_adapter, save_layer, save_model
from tests.checkpoints.support import save, stored_model, tensors_in, with_adapters
from tests.checkpoints.test_saving import contents, fp8_checkpoint
from tests.layers.support import by_name
from tests.models.configs import tiny_model

WIDE = {"hidden_size": 128, "intermediate_size": 512}  # So that the noise averages out.


def in_type(dtype, but=()):
    return lambda tensors: {
        name: x if name.endswith(but) else x.astype(dtype) for name, x in tensors.items()
    }


def flat(arrays):
    return np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(arrays)])


def share_kept(saved, before, trained):
    update = flat(trained) - flat(before)
    return (flat(saved) - flat(before)) @ update / (update @ update)


def nudged(module, share):
    random = np.random.default_rng(0)

    def nudge(x):
        return np.asarray(x) * (1 + share * random.choice([-1, 1], x.shape)).astype(x.dtype)

    return jax.tree.map(nudge, module)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.sampled_from([jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn]),
    st.sampled_from([np.float32, np.float64]),
    st.floats(-400, 400, width=32, allow_subnormal=False) | st.floats(-(2**-8), 2**-8),
)
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(narrow, wide, value):
    values, info = np.full(70_001, value, wide), jnp.finfo(narrow)
    rounded = np.float64(round_stochastically(values, np.dtype(narrow), (1, 2)))
    step = max(abs(value), float(info.smallest_normal)) * float(info.eps)
    assert len(set(rounded)) <= 2 and np.abs(rounded - values).max() <= step
    assert abs(rounded.mean() - values[0]) <= 0.01 * step
    exact = values.astype(narrow)
    assert round_stochastically(exact.astype(wide), exact.dtype, (3,)).tobytes() == exact.tobytes()


@pytest.mark.parametrize(("stored", "share"), [(jnp.bfloat16, 1e-3), (jnp.float16, 1e-4)])
def test_an_update_below_half_a_step_survives_and_repeats(tmp_path, stored, share):
    before = load_model(stored_model(tmp_path, "llama", in_type(stored), WIDE)[1])
    for name in "first", "second":
        save_model(trained := nudged(before, share), tmp_path / name)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert {x.dtype for x in tensors_in(tmp_path / "first").values()} == {np.dtype(stored)}
    assert share_kept(load_model(tmp_path / "first"), before, trained) == pytest.approx(1, abs=0.05)


def test_a_small_adapter_survives_merging_on_the_way_out_and_in(tmp_path):
    _, folder = stored_model(tmp_path, "llama", in_type(jnp.bfloat16), WIDE)
    before = load_model(folder, param_dtype=jnp.bfloat16)
    model = with_adapters(before, 2, size=0.01, targets=r"mlp\.\w+")
    save_model(model, tmp_path / "exact", dtype=jnp.float32)
    save_model(model, tmp_path / "merged")
    save_adapter(model, tmp_path / "adapter")
    exact = load_model(tmp_path / "exact")

    def as_computed(model):
        return jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), model)

    assert share_kept(as_computed(exact), before, exact) < 0.5  # Rounding to the nearest.
    for found in (
        load_model(tmp_path / "merged"),
        load_model(tmp_path / "adapter", param_dtype=jnp.bfloat16),
        load_model(tmp_path / "adapter", dtype=jnp.bfloat16),
    ):
        assert share_kept(as_computed(found), before, exact) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_unchanged_weights_keep_their_bits(tmp_path, stored):
    _, folder = stored_model(tmp_path, "llama", in_type(stored))
    model, want = load_model(folder, param_dtype=jnp.bfloat16), tensors_in(folder)
    embedding = np.array(model.embed_tokens.embedding[...])
    embedding[3] = want["model.embed_tokens.weight"][3] = 0.5
    model.embed_tokens.embedding.set_value(embedding)
    save_model(model, tmp_path / "same")
    save_model(model, tmp_path / "narrow", dtype=jnp.bfloat16)
    same, narrow = tensors_in(tmp_path / "same"), tensors_in(tmp_path / "narrow")
    for name, x in want.items():
        assert same[name].tobytes() == x.tobytes()
        assert narrow[name].tobytes() == x.astype(jnp.bfloat16).tobytes()


@pytest.mark.parametrize(
    ("suffix", "scale_type"), [("weight_scale_inv", np.float32), ("scale", jnp.float8_e8m0fnu)]
)
@pytest.mark.filterwarnings("ignore:.*stores FP8")
def test_an_fp8_layer_keeps_its_bits_or_its_update(tmp_path, suffix, scale_type):
    fp8_checkpoint(folder := tmp_path / "fp8", suffix, scale_type)
    original, before = contents(folder), load_layer(folder)
    for param_dtype in jnp.float32, jnp.bfloat16:
        save_layer(load_layer(folder, param_dtype=param_dtype), folder)
        assert contents(folder) == original

    one_changed = jax.tree.map(np.array, before)
    one_changed.o_proj.kernel.get_value()[0, 0] = 1000  # Its block needs a larger scale.
    save_layer(one_changed, tmp_path / "one", source=folder)
    got, want = (flat(by_name(x)) for x in (load_layer(tmp_path / "one"), one_changed))
    differs = (got != want) & (want != 1000)
    assert (np.abs(want[differs]) < 1000 * 2.0**-13).all()  # The new scale makes these subnormal.

    save_layer(trained := nudged(before, 0.02), folder)
    kept = share_kept(*map(by_name, (load_layer(folder), before, trained)))
    assert kept == pytest.approx(1, abs=0.1)


def test_a_layer_keeps_a_small_update(tmp_path):
    before = load_layer(save(tmp_path, edit=in_type(jnp.bfloat16)))
    save_layer(trained := nudged(before, 1e-3), tmp_path)
    kept = share_kept(*map(by_name, (load_layer(tmp_path), before, trained)))
    assert kept == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("others", [jnp.bfloat16, pytest.param("float32", marks=pytest.mark.slow)])
def test_what_is_float32_on_purpose_stays_so(tmp_path, others):
    wide = "A_log", "dt_bias", "e_score_correction_bias"
    if others == jnp.bfloat16:
        wide += "o_norm.weight", "lm_head.weight"
    _, folder = stored_model(tmp_path, "kimi_linear", in_type(others, but=wide))
    model, exact = load_model(folder, param_dtype=jnp.bfloat16), arrays_of(load_model(folder))
    kept = {name: x for name, x in arrays_of(model).items() if x.dtype == np.float32}
    assert len(kept) == len(wide)
    np.testing.assert_array_equal(flat(kept), flat({name: exact[name] for name in kept}))
    layer = load_layer(folder, 0, param_dtype=jnp.bfloat16)
    assert layer.A_log.dtype == np.float32 and layer.q_proj.kernel.dtype == jnp.bfloat16

    save_model(model, tmp_path / "new", dtype=jnp.bfloat16)
    want = in_type(jnp.bfloat16, but=wide)(tensors_in(folder))
    for name, x in tensors_in(tmp_path / "new").items():
        assert (x.dtype, x.tobytes()) == (want[name].dtype, want[name].tobytes()), name


def test_a_fresh_routers_bias_is_not_narrowed(tmp_path):
    save_model(tiny_model(tmp_path, "deepseek_v3"), tmp_path / "new", dtype="bfloat16")
    wide = [name for name, x in tensors_in(tmp_path / "new").items() if x.dtype == np.float32]
    assert wide == ["model.layers.1.mlp.gate.e_score_correction_bias"]


@pytest.mark.parametrize("dtype", ["int8", bool, jnp.float8_e4m3fn, "complex64", "halfish"])
def test_only_float_types_are_taken(tmp_path, dtype):
    with pytest.raises(ValueError, match="dtype must be one of bfloat16"):
        save_model(tiny_model(tmp_path, "llama"), tmp_path / "new", dtype=dtype)
    for load in load_model, load_layer:
        with pytest.raises(ValueError, match="param_dtype must be one of bfloat16"):
            load(tmp_path / "llama", param_dtype=dtype)
