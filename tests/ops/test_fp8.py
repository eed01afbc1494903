"""Products in FP8, against NumPy's rounding and float64 sums."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import jaxdsa
from jaxdsa._src.base.device import Device
from jaxdsa._src.base.quantizing import quantized
from jaxdsa._src.ops.fp8 import Update, check_fp8, product_in_fp8
from jaxdsa._src.ops.probes.cases import Sample
from jaxdsa._src.ops.probes.experts import fp8_experts
from tests.fp8_support import compiled_for_an_h100

TOKENS, INPUTS, OUTPUTS, RANK = 37, 70, 45, 3
SUMS = 1e-6


def skip_without_fp8():
    if float(jax.devices()[0].compute_capability) < 8.9:
        pytest.skip("needs FP8 in the matrix units")


def rounded(x, axis=None):
    largest = np.maximum(np.abs(x).max(axis=axis, keepdims=True), 1e-30).astype(np.float64)
    scale = 2.0 ** np.floor(np.log2(largest / 224)) if axis is None else largest / 448
    return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale


def gradient_of_the_matrix(x, d_y):
    scales = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-30).astype(np.float64) / 448
    return (rounded(x, 1) / scales).T @ rounded(d_y * scales)


def error(found, wanted, axis=None):
    difference = np.asarray(found, np.float64) - wanted
    return np.max(np.linalg.norm(difference, axis=axis) / np.linalg.norm(wanted, axis=axis))


def operands(seed, spread=0):
    """The rows' magnitudes lie up to 2^spread above and below one that is drawn."""
    random = np.random.default_rng(seed)

    def draw(rows, columns, spread=0):
        exponents = random.uniform(-12, 12) + random.uniform(-spread, spread, (rows, 1))
        return (random.standard_normal((rows, columns)) * 2**exponents).astype(np.float32)

    x, d_y = draw(TOKENS, INPUTS, spread), draw(TOKENS, OUTPUTS, spread)
    return x, draw(INPUTS, OUTPUTS), d_y


@jax.jit
def both_passes(x, matrix, d_y):
    y, pull_back = jax.vjp(product_in_fp8, x, matrix)
    return y, *pull_back(d_y)


@pytest.mark.parametrize("seed", range(8))
def test_each_product_is_that_of_its_rounded_operands(seed):
    x, matrix, d_y = operands(seed, spread=3 * seed)
    y, d_x, d_matrix = both_passes(x, matrix, d_y)
    assert error(y, rounded(x, 1) @ rounded(matrix), axis=1) < SUMS
    assert error(d_x, rounded(d_y, 1) @ rounded(matrix).T, axis=1) < SUMS
    assert error(d_matrix, gradient_of_the_matrix(x, d_y)) < SUMS
    exact = x.astype(np.float64) @ matrix, d_y.astype(np.float64) @ matrix.T, x.T @ d_y
    for found, wanted in zip((y, d_x, d_matrix), exact, strict=True):
        assert 0.02 < error(found, wanted) < 0.05


def test_a_row_does_not_depend_on_the_others():
    x, matrix, d_y = operands(0)
    y, d_x, _ = both_passes(x, matrix, d_y)
    x[1], x[2], d_y[1], d_y[2] = 1e30, np.nan, 1e30, np.nan
    beside_others = both_passes(x, matrix, d_y)
    np.testing.assert_array_equal(beside_others[0][3:], y[3:])
    np.testing.assert_array_equal(beside_others[1][3:], d_x[3:])


@pytest.mark.parametrize("zeros", range(3))
@pytest.mark.parametrize("rows", [slice(5), slice(None)])
def test_zeros_give_zeros_and_spoil_nothing(zeros, rows):
    x, matrix, d_y = given = operands(1)
    given[zeros][rows] = 0
    x_8, matrix_8, d_y_8 = rounded(x, 1), rounded(matrix), rounded(d_y, 1)
    wanted = x_8 @ matrix_8, d_y_8 @ matrix_8.T, gradient_of_the_matrix(x, d_y)
    for found, want in zip(both_passes(*given), wanted, strict=True):
        np.testing.assert_allclose(found, want, rtol=0, atol=SUMS * np.abs(want).max())


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("spoilt", range(3))
def test_what_is_not_finite_reaches_the_results(spoilt, value):
    x, matrix, d_y = given = operands(2)
    given[spoilt][4, 5] = value
    with np.errstate(invalid="ignore"):
        exact = x @ matrix, d_y @ matrix.T, x.T @ d_y
    for found, wanted in zip(both_passes(*given), exact, strict=True):
        assert not np.isfinite(np.asarray(found)[~np.isfinite(wanted)]).any()


def test_an_update_is_not_rounded_even_beside_a_matrix_of_zeros():
    x, matrix, d_y = operands(3)
    x[0] = 0
    first, second = matrix[:, :RANK], matrix[:RANK]

    @functools.partial(jax.jit, static_argnums=0)
    def passes(product):
        y, pull_back = jax.vjp(product, x, first, second)
        return y, *pull_back(d_y)

    def ours(x, first, second):
        update = Update(jax.lax.stop_gradient(x) @ first, first, second)
        return product_in_fp8(x, jnp.zeros_like(matrix), update=update)

    with jax.default_matmul_precision("highest"):
        for found, wanted in zip(passes(ours), passes(lambda x, a, b: x @ a @ b), strict=True):
            assert error(found, wanted) < 1e-6


@pytest.mark.parametrize("format", ["fp8", "4bit"])
def test_a_narrow_matrix_counts_as_its_values_and_is_kept_narrow(format):
    x, matrix, d_y = operands(4)
    x, narrow = x[:, :64], jax.jit(quantized, static_argnums=1)(matrix[:64], format)

    @jax.jit
    def passes(matrix):
        y, pull_back = jax.vjp(lambda x: product_in_fp8(x, matrix), x)
        return (y, *pull_back(d_y)), jax.tree.leaves(pull_back)

    found, kept = passes(narrow)
    wide = np.asarray(narrow.widen(jnp.float32))
    assert error(found[0], rounded(x, 1) @ rounded(wide)) < SUMS
    assert error(found[1], rounded(d_y, 1) @ rounded(wide).T) < SUMS
    assert all(array.itemsize == 1 for array in kept if array.size >= x.size)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(37, 70, 45), (1024, 4096, 768)])
def test_the_matrix_units_give_what_a_cpu_does(sizes):
    """They keep fewer bits of a sum. Rounding to FP8 changes the results four times as much."""
    skip_without_fp8()
    (tokens, inputs, outputs), random = sizes, np.random.default_rng(0)
    shapes = (tokens, inputs), (inputs, outputs), (inputs, 16), (16, outputs), (tokens, outputs)
    given = [random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]
    given[2] = (given[2] / 4).astype(jnp.bfloat16)

    def adapted(x, matrix, first, second):
        update = Update(jax.lax.stop_gradient(x) @ first, first, second)
        return product_in_fp8(x, matrix, update=update)

    def passes(*arrays):
        y, pull_back = jax.vjp(adapted, *arrays[:-1])
        return y, *pull_back(arrays[-1])

    wanted = jax.jit(passes)(*jax.device_put(given, jax.devices("cpu")[0]))
    program = jax.jit(passes).lower(*given).compile({"xla_gpu_enable_triton_gemm": False})
    assert program.as_text().count('"__cublas$lt$matmul$f8"') == 3
    for found, want in zip(program(*given), wanted, strict=True):
        assert error(found, np.asarray(want, np.float64)) < 7e-3


@pytest.mark.assembled
def test_the_xla_path_rounds_rows_on_a_gpu_too():
    """There, XLA leaves out a conversion that the next one undoes."""

    def compiled(function, **arrays):
        on_xla = functools.partial(function, implementation="xla")
        return compiled_for_an_h100(on_xla, {"xla_gpu_enable_triton_gemm": False}, **arrays)

    probe = fp8_experts(Sample("bfloat16", 37))
    assert "f8e4m3fn[37,1024]" in compiled(probe.function, **probe.fixed)
    query = np.zeros((1, 40, 3, 64), jnp.bfloat16)
    select = functools.partial(jaxdsa.indexer_topk, topk=8, fp8=True)
    assert "f8e4m3fn[1,40,3,64]" in compiled(
        select, query=query, key=query[:, :, 0], weights=query[..., 0]
    )


@pytest.mark.parametrize(
    ("kind", "capability", "is_taken"),
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", False),
        ("NVIDIA A100-SXM4-80GB", None, False),
        ("NVIDIA GeForce RTX 3090", "8.6", False),
        ("Tesla T4", "7.5", False),
        ("NVIDIA L40S", "8.9", True),
        ("NVIDIA H200", None, True),
        ("NVIDIA B200", "10.0", True),
        ("NVIDIA GeForce RTX 5090", "12.0", True),
    ],
)
def test_an_older_gpu_is_refused_by_name(kind, capability, is_taken):
    device = Device("gpu", kind, capability, None)
    if is_taken:
        assert check_fp8("--fp8", device, "bfloat16") is None
    else:
        with pytest.raises(ValueError, match=f"--fp8 needs .* 8.9 .* {kind}"):
            check_fp8("--fp8", device, "bfloat16")


@pytest.mark.slow
def test_weights_overshoot_only_if_they_start_at_fp8_values():
    """That is why the trainer refuses such weights. The wanted change is 1% of their size."""
    random, size = np.random.default_rng(0), 256
    x = random.standard_normal((size, 4), np.float32) @ random.standard_normal(
        (4, size), np.float32
    )
    change = x.T @ random.standard_normal((size, size), np.float32)
    wanted = x @ (change * 2e-4 / change.std())
    adam = optax.adam(optax.cosine_decay_schedule(2e-5, 150))

    @jax.jit
    def share_learnt(first):
        target = product_in_fp8(x, first) + wanted

        def step(_, carry):
            gradient = jax.grad(lambda w: ((product_in_fp8(x, w) - target) ** 2).sum())(carry[0])
            update, state = adam.update(gradient, carry[1])
            return carry[0] + update, state

        last, _ = jax.lax.fori_loop(0, 150, step, (first, adam.init(first)))
        return (x @ (last - first) * wanted).sum() / (wanted**2).sum()

    matrix = random.standard_normal((size, size), np.float32) / 50
    assert share_learnt(matrix) == pytest.approx(1, abs=0.1)
    assert share_learnt(quantized(matrix, "fp8").widen(np.float32)) > 1.5
