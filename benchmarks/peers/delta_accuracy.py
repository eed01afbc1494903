"""The delta rule's errors in bfloat16, beside FLA's. Needs PyTorch and FLA.

Both get the same rounded inputs, and are judged by the token-by-token recurrence in float64. Each
head of each document of a reference case becomes a head of one row, with its gates activated.
"""

import functools
import json
import os
import pathlib

os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "FLA_FLASH_QLA": "0"}

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from jaxdsa import reference

DATA = pathlib.Path(__file__).parents[2] / "tests" / "data"
TOKENS, HEADS, WIDTH = 256, 32, 128  # All cases are padded to these, so that FLA compiles once.
NAMES = "out", "dq", "dk", "dv", "dg", "dbeta"


def stored_heads(folder):
    """Whether to normalise, and each head's q, k, v, g, beta, h0, dO and dht."""
    data = dict(np.load(folder / "io.npz"))
    meta, gate, beta = json.loads(str(data["meta"])), data["g"], data["beta"]
    if meta["gate"] != "log":
        z = gate + data["dt_bias"].reshape(gate.shape[2:])
        rate = np.exp(data["A_log"]).reshape(-1, *[1] * (gate.ndim - 3))
        bound = meta["lower_bound"]
        gate = bound * jax.nn.sigmoid(rate * z) if bound else -rate * np.logaddexp(z, 0)
    beta = meta["beta_max"] * jax.nn.sigmoid(beta) if meta["beta_logits"] else beta
    batch, _, count, _ = data["v"].shape
    bounds, heads = data["cu_seqlens"], []
    for row, document, head in np.ndindex(batch, len(bounds) - 1, count):
        *inputs, d_out = (
            x[row, bounds[document] : bounds[document + 1], head * x.shape[2] // count]
            for x in map(np.asarray, (data["q"], data["k"], data["v"], gate, beta, data["do"]))
        )
        h0, dht = (data.get(name, 0 * data["ht"])[row + document, head] for name in ("h0", "dht"))
        heads.append((*inputs, h0, d_out, dht))
    return meta["l2norm"], heads


def one_key_heads(kind, log_decays):
    """One unit key for each head, written 256 times with a beta of 1."""
    random, heads = np.random.default_rng(0), []
    for log_decay in log_decays:
        query, key, value, d_out = random.standard_normal((4, TOKENS, WIDTH))
        key = np.tile(key[0] / np.linalg.norm(key[0]), (TOKENS, 1))
        gate, state = np.full(key.shape[: 1 + (kind == "kda")], log_decay), np.zeros((WIDTH, WIDTH))
        heads.append((query, key, value, gate, np.ones(TOKENS), state, d_out, state))
    return True, heads


def as_one_row(heads):
    """Also gives a mask of the real entries of each of the first five arrays."""

    def stacked(place, parts):
        is_state = place in (5, 7)
        shape = (WIDTH, WIDTH) if is_state else (TOKENS, WIDTH)[: parts[0].ndim]
        whole = np.zeros((HEADS, *shape), np.float32)
        for target, part in zip(whole, parts, strict=False):
            target[tuple(map(slice, part.shape))] = part
        return (whole if is_state else whole.swapaxes(0, 1))[None]

    columns = list(enumerate(zip(*heads, strict=True)))
    arrays = [stacked(*column) for column in columns]
    real = [stacked(place, [*map(np.ones_like, parts)]) > 0 for place, parts in columns[:5]]
    rounded = [x.astype(jnp.bfloat16) if i in (0, 1, 2, 6) else x for i, x in enumerate(arrays)]
    return rounded, [real[2], *real]


@functools.partial(jax.jit, static_argnums=(0, 1))
def in_jax(function, normalize, *arrays):
    def run(query, key, value, gate, beta):
        options = {"normalize_qk": normalize, "return_final_state": True}
        return function(
            query, key, value, log_decay=gate, beta=beta, initial_state=arrays[5], **options
        )

    (out, _), pull_back = jax.vjp(run, *arrays[:5])
    return out, *pull_back(arrays[6:])


def in_fla(normalize, *arrays):
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    *inputs, h0, d_out, dht = (
        torch.tensor(np.float32(x), dtype=getattr(torch, x.dtype.name), device="cuda").contiguous()
        for x in arrays
    )
    inputs = [x.requires_grad_() for x in inputs]
    results = (chunk_kda if inputs[3].ndim == 4 else chunk_gated_delta_rule)(
        *inputs, initial_state=h0, output_final_state=True, use_qk_l2norm_in_kernel=normalize
    )
    gradients = torch.autograd.grad(results, inputs, (d_out, dht))
    return [x.detach().float().cpu().numpy() for x in (results[0], *gradients)]


def cases():
    for kind in "gdn", "kda":
        yield f"{kind}_one_key", *one_key_heads(kind, [-0.01] * 8)
        # With one decay for all, much depends on which way it happens to round.
        yield f"{kind}_one_key_decays", *one_key_heads(kind, -np.geomspace(0.002, 0.05, HEADS))
        for folder in sorted(DATA.glob(f"{kind}_*")):
            if "layer" not in folder.name:
                yield folder.name, *stored_heads(folder)


def main():
    print("Relative L2 errors in percent, then the largest absolute error of dg")
    print(" " * 28, *(f"{name:>9}" for name in NAMES))
    for name, normalize, heads in cases():
        arrays, real = as_one_row(heads)
        with jax.enable_x64(True):
            wide = in_jax(reference.gated_delta_rule, normalize, *map(np.float64, arrays))
            exact = [np.asarray(x)[mask] for x, mask in zip(wide, real, strict=True)]
        ours = functools.partial(in_jax, jaxdsa.gated_delta_rule)
        for library, run in ("jaxdsa", ours), ("FLA", in_fla):
            found = zip(run(normalize, *arrays), real, exact, strict=True)
            errors = [np.float64(x)[mask] - want for x, mask, want in found]
            shares = (
                np.linalg.norm(x) / np.linalg.norm(y) for x, y in zip(errors, exact, strict=True)
            )
            figures = *(f"{100 * x:9.3g}" for x in shares), f"{abs(errors[4]).max():9.2g}"
            print(f"{name:<20}{library:<8}", *figures, flush=True)


if __name__ == "__main__":
    main()
