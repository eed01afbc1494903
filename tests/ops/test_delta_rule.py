import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.ops.gated_delta_rule import core
from tests.delta_support import (
    assert_passes_close,
    both_kinds,
    both_passes,
    check_delta,
    compiled_passes,
    delta_case,
    expected,
)
from tests.support import KERNELS, XLA, XLA_BF16, assert_close, primitives, segments

# Most tests share this shape, and so a compiled program.
PACKINGS = segments([1, 63, 65, 2], [100, -31], [-70, 9, -3, 49])
per_token = ("query", "key", "value", "log_decay", "beta")


@both_kinds
def test_boundaries_inside_chunks_and_padding_that_holds_nan(path, kind):
    case, padding = delta_case(path, kind, PACKINGS), PACKINGS == 0
    clean = check_delta(path, case)
    for array in (*(case.inputs[name] for name in per_token), case.cotangent[0]):
        array[padding] = np.nan
    got = jax.device_get(compiled_passes(case, implementation=path.implementation))
    chex.assert_trees_all_equal(got, clean)
    assert not any(x[padding].any() for x in (got[0][0], *(got[1][name] for name in per_token)))


@both_kinds
@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70)), min_size=1, max_size=9))
def test_any_packing(path, kind, runs):
    """Ids come back after other documents and after padding, and a row may be all padding."""
    ids = np.resize(np.repeat(*np.int32(runs).T), PACKINGS.shape)
    check_delta(path, delta_case(path, kind, ids))


@both_kinds
@pytest.mark.parametrize("log_decay", [-5, -20, -1000, -np.inf])
def test_strong_decay(path, kind, log_decay):
    case = delta_case(path, kind, PACKINGS)
    gate = np.full_like(case.inputs["log_decay"], log_decay)
    if kind == "kda":
        gate[..., 0] = -0.01  # Beside the strong channels, which must not drown it.
    check_delta(path, case.replace(log_decay=gate))


@both_kinds
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_a_saturated_gate_has_a_gradient_of_zero(path, kind, gate):
    case = delta_case(path, kind, segments([5, -2, 70]), (2, 4), (96, 48), gate)
    saturated = case.inputs["log_decay"]
    saturated.a_log[:2] = 89, 1000
    saturated.raw[0, 9, 2], saturated.raw[0, 11, 2] = np.inf, -np.inf
    d_gate = check_delta(path, case)[1]["log_decay"]
    assert not any(x.any() for x in (d_gate.raw[:, :, :2], d_gate.a_log[:2], d_gate.dt_bias[:2]))


def test_a_rate_beyond_float32_that_meets_a_tiny_softplus(path):
    case = delta_case(path, "gdn", segments([77]), (2, 4), (96, 48), "softplus")
    case.inputs["log_decay"].a_log[0], case.inputs["log_decay"].dt_bias[0] = 96, -100
    assert check_delta(path, case)[1]["log_decay"].a_log[0] != 0


@both_kinds
@pytest.mark.parametrize("log_decay", [0, -0.01])
def test_one_key_again_and_again(path, kind, log_decay):
    """Random keys would hide an unstable inverse."""
    path = XLA_BF16 if path == XLA else path
    case = delta_case(path, kind, segments([256]), heads=(1, 1), widths=(4, 6))
    like = {name: functools.partial(np.full_like, case.inputs[name]) for name in per_token}
    case = case.replace(
        key=like["key"](0.5), beta=like["beta"](1), log_decay=like["log_decay"](log_decay)
    )
    # A state is now the sum of a chunk's 64 updates, which cancel, and which the matrix units take
    # in bfloat16: their rounding errors of 2^-8 add up to the root of 64 times that.
    check_delta(path if path == XLA_BF16 else path._replace(tolerance=2**-5), case)


@pytest.mark.gpu
@both_kinds
def test_one_key_with_any_decay_is_as_accurate_as_in_fla(kind):
    """The bounds are FLA's errors on such inputs, from `benchmarks/peers/delta_accuracy.py`."""
    case = delta_case(KERNELS, kind, segments([256]), heads=(32, 32), widths=(128, 128))
    key, beta, gate = (case.inputs[name] for name in ("key", "beta", "log_decay"))
    decays = -np.geomspace(0.002, 0.05, 32, dtype=np.float32).reshape(-1, *[1] * (kind == "kda"))
    case = case.replace(
        key=key[:, :1].repeat(256, axis=1),
        beta=np.ones_like(beta),
        log_decay=np.broadcast_to(decays, gate.shape),
        initial_state=np.zeros_like(case.inputs["initial_state"]),
    )
    case = case._replace(cotangent=(case.cotangent[0], np.zeros_like(case.cotangent[1])))
    got, want = compiled_passes(case, implementation="mosaic_gpu"), expected(case)
    out_bound, gate_bound = {"gdn": (0.021, 0.091), "kda": (0.0244, 0.028)}[kind]
    assert np.linalg.norm(np.float64(got[0][0]) - want[0][0]) < out_bound * np.linalg.norm(
        want[0][0]
    )
    assert np.abs(np.float64(got[1]["log_decay"]) - want[1]["log_decay"]).max() < gate_bound


@pytest.mark.parametrize(
    ("kind", "gate", "lengths"),
    [("gdn", "softplus", [77]), ("gdn", "bounded", [5, -2, 70]), ("kda", "softplus", [5, -2, 70])],
)
def test_uneven_widths_and_grouped_heads(path, kind, gate, lengths):
    check_delta(path, delta_case(path, kind, segments(lengths), (2, 4), (96, 48), gate))


@both_kinds
@pytest.mark.slow
def test_many_heads(path, kind):
    """From 32 heads in all rows, the kernels launch each backward scan on its own."""
    check_delta(path, delta_case(path, kind, PACKINGS, heads=(11, 11)))


@both_kinds
@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 1100])
def test_one_token_and_several_blocks_of_chunks(path, kind, tokens):
    check_delta(path, delta_case(path, kind, segments([tokens]), gate="bounded"))


@both_kinds
@pytest.mark.slow
def test_gates_in_16_bits_and_float16_inputs(path, kind):
    path = path._replace(dtype=jnp.float16, tolerance=XLA_BF16.tolerance)
    case = delta_case(path, kind, segments([70, 9]), gate="softplus")
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), case.inputs)
    got = check_delta(path, case.replace(log_decay=narrow["log_decay"], beta=narrow["beta"]))
    assert {x.dtype for x in jax.tree.leaves(got[1]["log_decay"])} == {np.dtype(jnp.bfloat16)}


@both_kinds
def test_a_carried_state(path, kind):
    case = delta_case(path, kind, segments([128]))

    class InTwoCalls:
        @staticmethod
        def gated_delta_rule(initial_state, segment_ids, **arguments):
            state, outputs = initial_state, []
            for part in np.s_[:100, 100:]:
                tokens = {name: arguments[name][:, part] for name in per_token}
                out, state = jaxdsa.gated_delta_rule(**arguments | tokens, initial_state=state)
                outputs.append(out)
            return jnp.concatenate(outputs, axis=1), state

    run = functools.partial(both_passes, module=InTwoCalls, implementation=path.implementation)
    assert_passes_close(jax.jit(run)(case), expected(case), path.tolerance)


@both_kinds
@pytest.mark.slow
def test_rows_under_vmap(path, kind):
    case = delta_case(path, kind, PACKINGS)
    run = functools.partial(both_passes, implementation=path.implementation)
    got = jax.jit(jax.vmap(run))(jax.tree.map(lambda x: x[:, None], case))
    assert_passes_close(jax.tree.map(lambda x: x[:, 0], got), expected(case), path.tolerance)


def test_a_new_packing_compiles_nothing(path):
    inputs = jax.device_put(delta_case(path, "gdn", segments([256])).inputs)
    chex.clear_trace_counter()

    @functools.partial(jax.jit, static_argnames="module")
    @chex.assert_max_traces(2)
    def run(inputs, ids, module=jaxdsa):
        options = {"implementation": path.implementation} if module is jaxdsa else {}
        return module.gated_delta_rule(**inputs, normalize_qk=True, segment_ids=ids, **options)

    for documents in range(1, 21):
        ids = jax.device_put(np.arange(256, dtype=np.int32)[None] * documents // 256 + 1)
        with jax.transfer_guard_device_to_host("disallow"):
            got = run(inputs, ids)
        assert_close(got, run(inputs, ids, reference), path.tolerance)


@both_kinds
def test_the_backward_pass_keeps_no_state_of_any_chunk(path, kind, monkeypatch):
    monkeypatch.setattr(core, "_KEPT_SHARE", 0)  # With room, KDA keeps what it has prepared.
    tokens, heads, width = 4096, 4, 128
    case = delta_case(path, kind, segments([tokens]), (heads, heads), (width, width))
    run = functools.partial(jaxdsa.gated_delta_rule, implementation=path.implementation)
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: run(**x), x)[1], case.inputs)
    extra = sum(x.size for x in jax.tree.leaves(kept)) - sum(x.size for x in case.inputs.values())
    # With a decay per head the kernels keep two 64 x 64 matrices of a chunk, and a small table.
    assert extra <= tokens * (1 + heads * (136 if path != XLA and kind == "gdn" else 0))


@both_kinds
@pytest.mark.slow
def test_temporaries_are_linear_in_the_tokens(path, kind):
    def temporary_bytes(tokens):
        case = delta_case(path, kind, segments([tokens]), widths=(32, 32))
        lowered = compiled_passes.lower(case, implementation=path.implementation)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(64_000) <= 11 * temporary_bytes(6400)


def test_the_remat_policy_spares_the_forward_scan():
    inputs = delta_case(XLA, "gdn", segments([70])).inputs

    def scans(**policy):
        loss = jax.checkpoint(lambda x: (jaxdsa.gated_delta_rule(**x) ** 2).sum(), **policy)
        steps = primitives(jax.make_jaxpr(jax.grad(loss))(inputs))
        return sum(step.primitive.name == "scan" and step.params["length"] == 2 for step in steps)

    assert scans(policy=jaxdsa.remat_policy) == scans() - 1  # Of those over the two chunks.


GOOD = delta_case(XLA, "kda", segments([5]), heads=(2, 4), gate="softplus").inputs
RAW, A_LOG, BIAS = jax.tree.leaves(GOOD["log_decay"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.fromkeys(["query", "key"], RAW[:, :, :3]), "3 heads of query and key must divide"),
        ({"log_decay": RAW[..., :3]}, r"log_decay must have shape \[B, T, H, K\] with K = 10"),
        ({"log_decay": RAW[:, :, :2, 0]}, r"\[B, T, H\] with H = 4"),
        ({"log_decay": -1.0}, "log_decay must be an array"),
        ({"log_decay": RAW}, "log_decay must be at most 0"),
        ({"log_decay": jaxdsa.DecayGate(RAW, A_LOG, BIAS.ravel())}, r"dt_bias.*\[H, K\]"),
        ({"log_decay": jaxdsa.DecayGate(RAW, BIAS, BIAS)}, r"a_log.*\[H\]"),
        ({"log_decay": jaxdsa.DecayGate(RAW, A_LOG, BIAS, -5.1)}, "at least -5 and below 0"),
        ({"log_decay": jaxdsa.DecayGate(RAW, A_LOG, BIAS, 0)}, "at least -5 and below 0; got 0"),
        ({"initial_state": GOOD["initial_state"].mT}, r"\[B, H, K, V\] with K = 10"),
        ({"beta": RAW}, r"beta must have shape \[B, T, H\]"),
        ({"value": GOOD["value"].astype("float16")}, "value is float16"),
        ({"scale": -1.0}, "scale must be a positive"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        jaxdsa.gated_delta_rule(**GOOD | change)


def test_the_checking_mode_finds_a_positive_log_decay():
    run = jax.jit(lambda gate: jaxdsa.gated_delta_rule(**GOOD | {"log_decay": gate}))
    with jaxdsa.checking_mode():
        run(-np.abs(RAW))
    with pytest.raises(ValueError, match="log_decay must be at most 0"), jaxdsa.checking_mode():
        run(RAW)
