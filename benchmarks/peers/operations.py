"""Times the peers from PyTorch, on the shapes and by the method of the other benchmarks.

    pip install torch nvidia-cudnn-frontend==1.35.1
    pip install flash-linear-attention==0.6.0 flash-qla==0.1.3 tilelang
    python -m benchmarks.peers.operations sparse|dense|indexer|cudnn-linear
    python -m benchmarks.peers.operations fla|flashqla|fla-layers|fla-nsa|fla-step

Each compiles its kernels on the first call, which takes minutes for FLA.
"""

import functools
import os
import statistics
import sys
import time

import torch
from torch.nn import attention, functional

TOKENS, QUERIES, TOPK = 32_768, 4096, 2048
CHECKED_QUERIES, CHECKED_TOKENS = 16, 256
# Heads, keys and the keys' width.
SPARSE_SHAPES = [(heads, 32_768, dim) for heads in (128, 64) for dim in (576, 512)]
SPARSE_SHAPES += [(128, 8192, 576)]
# Heads, key heads, key width and value width, then tokens and documents.
DENSE_SHAPES = [(32, 8, 128, 128), (16, 2, 256, 256), (32, 32, 192, 128), (32, 8, 64, 64)]
DENSE_SHAPES += [(32, 8, 128, 128, *row) for row in ((TOKENS, 16), (4096, 1), (131_072, 1))]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def check(got, want):
    errors = [float((x.float() - y).norm() / y.norm()) for x, y in zip(got, want, strict=True)]
    if not all(error < 2e-2 for error in errors):
        raise SystemExit(f"Wrong result: relative errors of {errors}.")
    return errors


def report(name, *functions):
    """As `common.milliseconds`: the median of three bursts of about 50 ms, each after a pause."""

    def seconds(function, calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    def burst(function):
        time.sleep(0.15)
        return seconds(function, max(1, min(round(0.05 / seconds(function, 1)), 15)))

    times = (statistics.median(burst(function) for _ in range(3)) for function in functions)
    print(f"  {name:<52}", *(f"{1e3 * x:8.3f} ms" for x in times), flush=True)


def time_sparse_attention(heads, keys, dim, order):
    from cudnn.deepseek_sparse_attention import DSA

    query, kv, d_out = normal(QUERIES, heads, dim), normal(keys, dim), normal(QUERIES, heads, 512)
    indices = torch.rand(QUERIES, keys, device="cuda").topk(TOPK).indices.int()
    indices = indices.sort().values if order == "ascending" else indices
    no_sinks = torch.full((heads,), -1e4, device="cuda")  # The backward pass demands some.
    forward = functools.partial(DSA.sparse_attention_forward_wrapper, query, kv, indices)
    results = forward()

    def backward(d_out=d_out):
        saved = query, kv, results["out"], d_out, results["lse"], no_sinks, indices
        return DSA.sparse_attention_backward_wrapper(*saved)

    few, rows = (x.float().requires_grad_() for x in (query[:CHECKED_QUERIES], kv))
    selected = rows[indices[:CHECKED_QUERIES].long()]
    out = (few @ selected.mT * dim**-0.5).softmax(-1) @ selected[..., :512]
    want = out.detach(), *torch.autograd.grad(out, (few, rows), d_out[:CHECKED_QUERIES].float())
    got = backward(d_out * (torch.arange(QUERIES, device="cuda") < CHECKED_QUERIES)[:, None, None])
    check([results["out"][:CHECKED_QUERIES], got["dq"][:CHECKED_QUERIES], got["dkv"]], want)
    report(f"cuDNN, {heads} heads, {keys // 1024}K, {dim}/512, {order}", forward, backward)


def time_dense_attention(heads, key_heads, dim, value_dim, tokens=TOKENS, documents=1):
    """Equal documents are a batch, which is the easiest form for it."""
    sizes = (heads, dim), (key_heads, dim), (key_heads, value_dim), (heads, value_dim)
    *inputs, d_out = (normal(documents, tokens // documents, *x).transpose(1, 2) for x in sizes)
    inputs = [x.requires_grad_() for x in inputs]

    def forward():
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    def both_passes(d_out=d_out):
        return torch.autograd.grad(forward(), inputs, d_out)

    rows, few = torch.arange(d_out.shape[2], device="cuda"), (..., slice(-64, None), slice(None))
    query, *keys = (x.detach().float().requires_grad_() for x in (inputs[0][few], *inputs[1:]))
    key, value = (x.repeat_interleave(heads // key_heads, 1) for x in keys)
    logits = (query @ key.mT * dim**-0.5).masked_fill(rows > rows[-64:, None], -torch.inf)
    out = logits.softmax(-1) @ value
    want = out.detach(), *torch.autograd.grad(out, (query, *keys), d_out[few].float())
    d_query, *of_keys = both_passes(d_out * (rows >= rows[-64])[:, None])
    errors = check([forward().detach()[few], d_query[few], *of_keys], want)
    report(
        f"cuDNN, {heads, key_heads, dim, value_dim}, {documents} x {len(rows)}",
        forward,
        both_passes,
    )
    print("    errors of out, dQ, dK and dV:", *(f"{x:.2%}" for x in errors))


def time_indexer(precision):
    """Its FP8 inputs come quantised, where ours are quantised within the time."""
    from cudnn.deepseek_sparse_attention import DSA

    query, key = normal(1, TOKENS, 64, 128), normal(1, TOKENS, 1, 128)
    weights, scales = normal(1, TOKENS, 64), {}
    if precision == "fp8":
        query, key = (x.to(torch.float8_e4m3fn) for x in (query, key))
        ones = (torch.ones(x.shape[:3], device="cuda") for x in (query, key))
        scales = dict(zip(["q_scale", "k_scale"], ones, strict=True))
    visible = torch.arange(1, TOKENS + 1, dtype=torch.int32, device="cuda")

    def select():
        found = DSA.indexer_forward_wrapper(query, key, weights, 1, precision=precision, **scales)
        return DSA.indexer_top_k_wrapper(found["scores"][0], visible, TOPK, return_val=False)

    scores = weights[0, -1].float() @ (query[0, -1].float() @ key[0, :, 0].float().T).relu()
    recall = torch.isin(select()["indices"][-1], scores.topk(TOPK).indices).float().mean()
    if not recall > 0.99:
        raise SystemExit(f"Wrong selection: a recall of {recall}.")
    report(f"cuDNN, scores and top-k, {precision}", select)


def recurrence(query, key, value, log_decay, beta):
    """The output [T, V] of one head, token by token."""
    query, key = (functional.normalize(x.float(), dim=-1) for x in (query, key))
    state, outputs = torch.zeros(128, 128, device="cuda"), []
    for q, k, v, g, b in zip(query, key, value.float(), log_decay, beta.float(), strict=True):
        state = state * g.exp().reshape(-1, 1)
        state = state + b * torch.outer(k, v - k @ state)
        outputs.append(128**-0.5 * q @ state)
    return torch.stack(outputs)


def time_delta_rule(name, kind, function, beta_type=torch.bfloat16):
    """`function` maps the five inputs, each [1, T, 32, ...], to the output."""
    query, key, value, d_out = (normal(1, TOKENS, 32, 128) for _ in range(4))
    query, key = (functional.normalize(x, dim=-1) for x in (query, key))
    gates = normal(*value.shape[: 3 + (kind == "KDA")], dtype=torch.float32)
    beta = normal(1, TOKENS, 32, dtype=beta_type).sigmoid()
    inputs = [query, key, value, functional.logsigmoid(gates) / 16, beta]
    forward = torch.no_grad()(functools.partial(function, *inputs))
    leaves = [x.detach().requires_grad_() for x in inputs]

    def both_passes():
        return torch.autograd.grad(function(*leaves), leaves, d_out)

    first = 0, slice(CHECKED_TOKENS), 0
    check([forward()[first]], [recurrence(*(x[first] for x in inputs))])
    if not all(gradient.isfinite().all() for gradient in both_passes()):
        raise SystemExit("The gradients are not finite.")
    report(f"{name}, {kind}", forward, both_passes)


def time_fla(with_flashqla):
    os.environ["FLA_FLASH_QLA"] = str(int(with_flashqla))
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    def out_of(operation, **options):
        return lambda *inputs: operation(*inputs, use_qk_l2norm_in_kernel=True, **options)[0]

    time_delta_rule("FlashQLA" if with_flashqla else "FLA", "GDN", out_of(chunk_gated_delta_rule))
    if not with_flashqla:
        time_delta_rule("FLA", "KDA", out_of(chunk_kda))
        bounded = out_of(chunk_kda, safe_gate=True, lower_bound=-5.0)
        time_delta_rule("FLA, bounded gates", "KDA", bounded)


def time_fla_layer(name, hidden, **sizes):
    """With its fused convolution and norm, and FlashQLA. It is checked only to be finite."""
    from fla import layers

    layer = getattr(layers, name)(hidden, expand_v=1, head_dim=128, **sizes).cuda().bfloat16()
    x, d_y = normal(1, TOKENS, hidden).requires_grad_(), normal(1, TOKENS, hidden)

    def both_passes():
        return torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], d_y)

    if not all(gradient.isfinite().all() for gradient in both_passes()):
        raise SystemExit("The gradients are not finite.")
    report(f"FLA's {name}, both passes", both_passes)


def time_fla_nsa(tokens=131_072, heads=64, key_heads=4, size=128):
    """On the first shape of `operations/sparse_attention.py`. It is checked only to be finite."""
    from fla.ops.nsa import parallel_nsa

    *inputs, d_out = (normal(1, tokens, n, 128) for n in (heads, key_heads, key_heads, heads))
    inputs, blocks = [x.requires_grad_() for x in inputs], torch.arange(tokens // size).cuda()
    ended = blocks < (torch.arange(tokens).cuda()[:, None, None] + 1) // size
    draws, chosen = (torch.rand(tokens, key_heads, len(blocks), device="cuda") * ended).topk(16)
    options = {"block_indices": chosen.masked_fill(draws == 0, tokens).sort().values[None]}
    options |= {"block_counts": (draws > 0).sum(2)[None], "block_size": size}

    def both_passes():
        return torch.autograd.grad(parallel_nsa(*inputs, **options), inputs, d_out)

    if not all(gradient[:, size:].isfinite().all() for gradient in both_passes()):
        raise SystemExit("The gradients are not finite.")
    report("FLA's parallel_nsa, both passes", both_passes)


def time_fla_step(batch=128):
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    tokens = [normal(batch, 1, 32, 128) for _ in range(3)]
    log_decay, beta = (
        -normal(batch, 1, 32, dtype=torch.float32).abs(),
        normal(batch, 1, 32).sigmoid(),
    )
    state = torch.zeros(batch, 32, 128, 128, device="cuda")
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    step = functools.partial(
        fused_recurrent_gated_delta_rule, *tokens, log_decay, beta=beta, **options
    )
    check([step()[0][0, :, 0]], [recurrence(*(x[0, :, 0] for x in (*tokens, log_decay, beta)))])
    report(f"FLA's fused_recurrent, GDN, batch {batch}", step)


def time_cudnn_linear(kind):
    """Its backward pass has no L2 norm, so both passes go without."""
    from cudnn.linear_attention import ops

    operation = ops.kimi_delta_attention if kind == "KDA" else ops.gated_delta_net
    bounds = torch.tensor([0, TOKENS], dtype=torch.int32, device="cuda")

    def run(*inputs):
        rows = (x.squeeze(0) for x in inputs)
        return operation(*rows, bounds, plan_name=f"{kind.lower()}_hopper_cuda")[0][None]

    time_delta_rule("cuDNN, no L2 norm", kind, run, beta_type=torch.float32)


PEERS = {
    "sparse": [
        (time_sparse_attention, *shape, order)
        for shape in SPARSE_SHAPES
        for order in ("shuffled", "ascending")
    ],
    "dense": [(time_dense_attention, *shape) for shape in DENSE_SHAPES],
    "indexer": [(time_indexer, "bf16"), (time_indexer, "fp8")],
    "fla": [(time_fla, False)],
    "flashqla": [(time_fla, True)],
    "fla-layers": [
        (functools.partial(time_fla_layer, num_heads=16, num_v_heads=32), "GatedDeltaNet", 2048),
        (functools.partial(time_fla_layer, num_heads=32), "KimiDeltaAttention", 2304),
    ],
    "fla-nsa": [(time_fla_nsa,)],
    "fla-step": [(time_fla_step,)],
    "cudnn-linear": [(time_cudnn_linear, "KDA"), (time_cudnn_linear, "GDN")],
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in PEERS:
        raise SystemExit(__doc__)
    print(f"{torch.cuda.get_device_name()}: forward, then backward or both passes", flush=True)
    torch.manual_seed(0)
    for function, *arguments in PEERS[sys.argv[1]]:
        function(*arguments)
