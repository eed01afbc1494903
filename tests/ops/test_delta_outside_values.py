"""The delta rule against flash-linear-attention's recurrences."""

import json

import jax
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from tests.delta_support import Case, both_passes, compiled_passes
from tests.support import XLA, golden, segments

_NAMES = [
    "basic",
    "state_grouped",
    "strong_decay",
    "packed",
    "packed_state",
    "repeated_keys",
    "d128",
]
CASES = [f"{kind}_{name}" for kind in ("gdn", "kda") for name in _NAMES] + ["kda_safe_gate"]
# What an exact computation loses once the operands of its products are rounded to bfloat16.
BF16_ERRORS = {"packed_state": 2e-2, "repeated_keys": 7e-2}


def one_document_to_a_row(data):
    """Only the first document of a row can have an initial state."""
    starts, lengths = data["cu_seqlens"][:-1], np.diff(data["cu_seqlens"])
    rows = np.minimum(starts[:, None] + np.arange(lengths.max()), lengths.sum() - 1)
    ids = segments(*[[length, length - lengths.max()] for length in lengths])
    for name in ["q", "k", "v", "g", "beta", "o", "dq", "dk", "dv", "dg", "dbeta", "do"]:
        data[name] = np.where((ids != 0).T, data[name][0, rows].T, 0).T
    return ids


def check(name, dtype, tolerance, passes):
    data = golden(name)
    meta = json.loads(str(data["meta"]))
    ids = segments(*[np.diff(data["cu_seqlens"])] * len(data["q"]))
    if name.endswith("packed_state"):
        ids = one_document_to_a_row(data)
    gate, beta, slope = data["g"], data["beta"], 1
    if meta["gate"] != "log":
        bias = data["dt_bias"].reshape(gate.shape[2:])
        gate = jaxdsa.DecayGate(gate, data["A_log"], bias, meta["lower_bound"])
    if meta["beta_logits"]:
        share = 1 / (1 + np.exp(-beta))
        beta, slope = meta["beta_max"] * share, meta["beta_max"] * share * (1 - share)
    inputs = {x: data[x[0]].astype(dtype) for x in ("query", "key", "value")}
    inputs |= {"log_decay": gate, "beta": beta, "initial_state": data.get("h0")}
    final = data["ht"][-len(ids) :]
    case = Case(inputs, ids, (data["do"], data.get("dht", 0 * final)))
    (out, state), d = passes(case, scale=meta["scale"], normalize_qk=meta["l2norm"])

    data["ht"] = final
    got = {"o": out, "ht": state, "dbeta": d["beta"] * slope, "dh0": d["initial_state"]}
    got |= {f"d{x[0]}": d[x] for x in ("query", "key", "value")} | {"dg": d["log_decay"]}
    sizes = {}
    if meta["gate"] != "log":
        got |= dict(zip(["dg", "dA_log", "ddt_bias"], jax.tree.leaves(got["dg"]), strict=True))
        # These two are sums that may cancel, so they are judged by their terms.
        terms = np.abs(data["dg"]).sum(axis=(0, 1))
        sizes = {"ddt_bias": terms, "dA_log": terms.reshape(len(terms), -1).sum(axis=1)}
    for key in got.keys() & data.keys():
        error = np.float32(got[key]).reshape(data[key].shape) - data[key]
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(sizes.get(key, data[key])), key
    assert {key for key in data if key[0] == "d"} - got.keys() <= {"do", "dht", "dt_bias"}


@pytest.mark.parametrize("name", CASES)
def test_outputs_states_and_gradients(path, name):
    def passes(case, **options):
        return compiled_passes(case, implementation=path.implementation, **options)

    check(name, path.dtype, 4e-5 if path == XLA else BF16_ERRORS.get(name[4:], 7e-3), passes)


@pytest.mark.parametrize("name", ["gdn_state_grouped", "gdn_packed", "kda_packed_state"])
def test_the_reference(name):
    def passes(case, **options):
        return jax.jit(lambda case: both_passes(case, reference, **options))(case)

    check(name, np.float32, 4e-5, passes)
