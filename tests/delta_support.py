"""Inputs and comparisons for the gated delta rule."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.ops.gated_delta_rule import xla
from jaxdsa._src.sequence.documents import roles_of
from tests.support import KERNELS, assert_close, in_float64, normal, segments

both_kinds = pytest.mark.parametrize("kind", ["gdn", "kda"])


class Case(NamedTuple):
    inputs: dict[str, Any]
    segment_ids: Any
    cotangent: tuple[Any, Any]

    def replace(self, **inputs):
        return self._replace(inputs=self.inputs | inputs)


def delta_case(path, kind, segment_ids, heads=(1, 2), widths=(10, 6), gate="plain"):
    """Gates are weak and writes gentle, so that a state outlives many chunks."""
    (batch, tokens), (key_dim, value_dim) = segment_ids.shape, widths
    channels = (heads[1], key_dim)[: 1 + (kind == "kda")]
    raw, rates = normal(3, batch, tokens, *channels), normal(4, heads[1]) / 2
    log_decay = {
        "plain": -np.abs(raw) * np.exp(rates - 5).reshape(-1, *[1] * (kind == "kda")),
        "softplus": jaxdsa.DecayGate(raw, rates, normal(5, *channels) - 5),
        "bounded": jaxdsa.DecayGate(raw, rates / 2, normal(5, *channels) - 6, lower_bound=-4.0),
    }
    states = batch, heads[1], key_dim, value_dim
    inputs = {
        "query": normal(0, batch, tokens, heads[0], key_dim, dtype=path.dtype),
        "key": normal(1, batch, tokens, heads[0], key_dim, dtype=path.dtype),
        "value": normal(2, batch, tokens, heads[1], value_dim, dtype=path.dtype),
        "log_decay": log_decay[gate],
        "beta": np.abs(normal(6, batch, tokens, heads[1])) / 5,
        "initial_state": normal(7, *states),
    }
    cotangent = normal(8, batch, tokens, heads[1], value_dim, dtype=path.dtype), normal(9, *states)
    return Case(inputs, segment_ids, cotangent)


def both_passes(case, module=jaxdsa, **options):
    """The output and the final state, and the gradient of every input."""
    options = {"normalize_qk": True, "return_final_state": True} | options
    results, pull_back = jax.vjp(
        lambda x: module.gated_delta_rule(**x, segment_ids=case.segment_ids, **options), case.inputs
    )
    cotangent = jax.tree.map(lambda d, x: d.astype(x.dtype), case.cotangent, results)
    return results, *pull_back(cotangent)


compiled_passes = jax.jit(both_passes, static_argnames=("implementation", "scale", "normalize_qk"))


def expected(case):
    return in_float64(lambda case: both_passes(case, reference), case)


def assert_passes_close(got, want, tolerance):
    """A gate's parameters have sums over all tokens, which may cancel: judge by their terms."""
    gates = [passes[1]["log_decay"] for passes in (got, want)]
    if isinstance(gates[0], jaxdsa.DecayGate):
        terms = np.abs(gates[1].raw).sum(axis=(0, 1))
        sizes = {"dt_bias": terms.max(), "a_log": terms.reshape(len(terms), -1).sum(axis=1).max()}
        for name, size in sizes.items():
            ours, theirs = (np.asarray(getattr(gate, name), float) for gate in gates)
            size = max(size, np.abs(theirs).max())  # A bounded gate's a_log has larger terms.
            np.testing.assert_allclose(ours, theirs, 0, tolerance * size, False, name, strict=True)
        got, want = ((x[0], x[1] | {"log_decay": x[1]["log_decay"].raw}) for x in (got, want))
    assert_close(got, want, tolerance)


def check_delta(path, case):
    got = jax.device_get(compiled_passes(case, implementation=path.implementation))
    assert_passes_close(got, expected(case), path.tolerance)
    return got


def check_summaries(kernels, kind):
    """What a backend gives the other ranks under `cp`, against the XLA path's."""
    ids = segments([60, 9], [69])
    case = delta_case(KERNELS, kind, ids, heads=(1, 1), widths=(80, 72))
    inputs = DeltaInputs(*list(case.inputs.values())[:5], None, None, roles_of(ids))
    options = {"options": DeltaOptions(0.3, True, None)}

    @functools.partial(jax.jit, static_argnums=0)
    def summaries(backend, inputs, cotangent):
        prepared = backend.prepare(inputs, **options)
        forward = jnp.split(backend.summarize(inputs, prepared, **options), [72], axis=-1)
        return forward, backend.summarize_backward(inputs, prepared, *cotangent, **options)

    got, want = (summaries(backend, inputs, case.cotangent) for backend in (kernels, xla))
    assert_close(got, want, KERNELS.tolerance)
