import functools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa._src.generation import api, defaults, loop
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa.nnx import add_lora, generate, load_model, save_model
from tests.models.configs import FAMILIES, IDS, TOKENS, UNLIKE, tiny_model
from tests.support import assert_close, cpu_mesh, exhaustive

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPTS = [np.random.default_rng(n).integers(0, 37, n) for n in (1, 300, 7)]
SAMPLING = {"max_new_tokens": 11, "temperature": 1.5, "key": jax.random.key(0)}


@jax.jit
def retrained(model, tokens, ids, replay):
    return model.log_probs(tokens, segment_ids=ids, replay=replay)


def packed(completions, length=320, **options):
    documents = [
        {"tokens": np.r_[prompt, x.tokens], "new": np.r_[np.zeros(len(prompt) - 1), x.log_probs, 0]}
        | (x.choices or {})
        for prompt, x in zip(PROMPTS, completions, strict=True)
    ]
    rows, ids, _ = jaxdsa.pack_documents(documents, length, **options)
    return rows.pop("tokens"), ids, rows.pop("new"), rows


def assert_retrains(model, completions, tolerance, replays=False):
    tokens, ids, want, choices = packed(completions, strategy="best_fit")
    got, aux = retrained(model, tokens, ids, choices if replays else None)
    assert_close(np.where(want != 0, got, 0), want, tolerance)
    return aux, choices, ids


def sampled_with_an_early_stop(model):
    """The first row stops at its second token, beside the same prompts or others."""
    sample = functools.partial(generate, model, **SAMPLING, return_choices=True)
    completions = sample(PROMPTS, stop_tokens=[36])
    programs = loop.read._cache_size(), loop.write._cache_size()
    stop = completions[0].tokens[:2][-1]
    stopped = sample(PROMPTS, stop_tokens=[stop])
    assert stopped[0].tokens[-1] == stop and len(stopped[0].tokens) <= 2
    beside_others, *_ = sample([PROMPTS[0], PROMPTS[1][:257], [3]], stop_tokens=[36])
    for got, want in zip([*stopped, beside_others], [*completions, completions[0]], strict=True):
        assert len(got.tokens) == 11 or got.tokens[-1] in (stop, 36)
        common = slice(min(len(got.tokens), len(want.tokens)))
        np.testing.assert_array_equal(got.log_probs[common], want.log_probs[common])
    assert programs == (loop.read._cache_size(), loop.write._cache_size())
    return completions


# These have every kind of cache and choice. transformers judges all families' continuations.
_OTHERS = [slow(x) if x in UNLIKE else exhaustive(x) for x in FAMILIES if x != "llama"]


@pytest.mark.parametrize("family", ["llama", *_OTHERS])
def test_sampled_log_probs_and_choices_are_those_of_training(tmp_path, family):
    model = tiny_model(tmp_path, family, dtype=jnp.float32, implementation="xla")
    aux, choices, ids = assert_retrains(model, sampled_with_an_early_stop(model), 1e-4)
    if aux.routes is not None:
        want = np.moveaxis(aux.routes, 0, 2)[ids != 0]
        np.testing.assert_array_equal(np.sort(choices["routes"][ids != 0]), np.sort(want))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_kernels_a_replay_gives_the_sampled_log_probs(tmp_path, family):
    model = tiny_model(tmp_path, family, dtype=jnp.float16, implementation="mosaic_gpu")
    assert_retrains(model, sampled_with_an_early_stop(model), 0.01, True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_a_changed_model_replays_the_choices_in_another_packing(tmp_path, family):
    model = tiny_model(tmp_path, family)
    completions = generate(model, PROMPTS, **SAMPLING, return_choices=True)
    own, choices, ids = assert_retrains(model, completions, 1e-4, replays=True)
    changed = jax.tree.map(lambda x: np.flip(x, -1).copy(), model)
    _, aux = retrained(changed, packed(completions, strategy="best_fit")[0], ids, choices)
    np.testing.assert_array_equal(aux.routes, own.routes)
    np.testing.assert_array_equal(aux.indices, own.indices)


def test_rows_are_independent_stop_alone_and_share_their_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_TOKENS_AT_ONCE", 1)  # So the long prompt is read in two pieces.
    model, prompts = tiny_model(tmp_path, "llama"), [[5], np.arange(300) % 37]
    greedy = functools.partial(generate, model, max_new_tokens=14, stop_tokens=[36])
    short, long = greedy(prompts)
    stop = next(x for x in short.tokens if x not in long.tokens)
    programs = loop.read._cache_size(), loop.write._cache_size()
    stopped, same = greedy([[5], prompts[1]], stop_tokens=[stop], max_new_tokens=13)
    assert stopped.tokens.tolist() == short.tokens[: short.tokens.tolist().index(stop) + 1].tolist()
    np.testing.assert_array_equal(same.tokens, long.tokens[:13])
    beside_another, _ = greedy([[5], prompts[1][:257]])
    np.testing.assert_array_equal(beside_another.log_probs, short.log_probs)
    assert programs == (loop.read._cache_size(), loop.write._cache_size())
    logits, _ = jax.jit(lambda model, x: model(x))(model, np.r_[prompts[1], long.tokens][None])
    np.testing.assert_array_equal(logits[0, 299:-1].argmax(-1), long.tokens)


def test_a_model_extends_its_cache(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe")
    extend, cache = jax.jit(lambda model, *x: model.extend(*x)), model.init_cache(1, 17)
    first, _, cache = extend(model, TOKENS[:1, :9], cache, np.int32([9]))
    second, aux, _ = extend(model, TOKENS[:1, 9:18], cache, np.int32([8]))
    want, whole = jax.jit(lambda model: model(TOKENS, segment_ids=IDS))(model)
    assert_close(np.r_[first[0], second[0, :8]], want[0, :17], 2e-5)
    np.testing.assert_array_equal(aux.routes[:, 0, :8], whole.routes[:, 0, 9:17])


@pytest.mark.slow
@pytest.mark.parametrize(("explicit", "expert_axis"), [exhaustive(True, "cp"), (False, "data")])
def test_a_sharded_model_with_adapters(tmp_path, explicit, expert_axis):
    def adapted(**options):
        model = load_model(tmp_path / "saved", **options)
        add_lora(model, 2, rngs=nnx.Rngs(0), targets=".*")
        nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
        return model

    save_model(tiny_model(tmp_path, "deepseek_v3"), tmp_path / "saved")
    cp = jaxdsa.ContextParallel("cp", batch_axis="data", head_axis="model", expert_axis=expert_axis)
    with jax.set_mesh(cpu_mesh(explicit, data=2, cp=2, model=2)):
        completions = generate(adapted(cp=cp, fsdp_axis=("data", "cp")), PROMPTS, **SAMPLING)
    assert_retrains(adapted(), completions, 1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [1, 4, 2, 3]),
        (0.5, 3, 1, [0, 16, 4, 9]),
        (1, None, 0.6, [0, 4, 0, 3]),
        (1, 3, 0.43, [0, 1, 0, 0]),
    ],
)
def test_the_draws_follow_their_distribution(temperature, top_k, top_p, weights):
    sampler = Sampler.of(temperature, top_k, top_p, jax.random.key(0))
    logits, numbers = np.tile(np.log([1, 4, 2, 3]), (20_000, 1)), np.arange(20_000)
    drawn = jax.jit(Sampler.__call__)(sampler, logits, 0 * numbers, numbers)
    shares, want = np.bincount(drawn, minlength=4) / 20_000, np.divide(weights, sum(weights))
    np.testing.assert_allclose(shares, want, atol=0.012)
    np.testing.assert_array_equal(shares == 0, want == 0)


def test_the_checkpoint_names_the_stop_tokens(tmp_path):
    model = tiny_model(tmp_path, "llama", {"eos_token_id": 3})
    assert defaults.default_stop_tokens(model) == [3]
    (tmp_path / "llama/generation_config.json").write_text(json.dumps({"eos_token_id": [4, 5]}))
    assert defaults.default_stop_tokens(model) == [4, 5]


_DRAWS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.mark.parametrize(
    ("stored", "given", "want"),
    [
        ({}, (None, None, None), (0, None, 1, ())),
        ({}, (None, None, 0.5), (1, None, 0.5, ())),
        ({}, (None, 3, None), (1, 3, 1, ())),
        (_DRAWS, (None, None, None), (0.6, 20, 0.95, ())),
        (_DRAWS, (0, None, 0.5), (0, 20, 0.5, ())),
        (_DRAWS | {"do_sample": False}, (None, None, None), (0, 20, 0.95, ())),
        (_DRAWS | {"do_sample": False}, (None, 5, None), (0.6, 5, 0.95, ())),
        ({"temperature": 0.9, "top_k": -1, "top_p": None}, (None,) * 3, (0.9, None, 1, ())),
        ({"repetition_penalty": 1.1, "min_p": 0}, (2, 1, 1), (2, 1, 1, ("repetition_penalty",))),
    ],
)
def test_the_checkpoint_fills_in_the_commands_options(small, stored, given, want):
    model, file = small
    file.write_text(json.dumps(stored))
    assert defaults.sampling_for(model, *given) == want
    file.write_text(json.dumps(stored | {"top_p": "high"}))
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p"):
        defaults.sampling_for(model, *given)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = tiny_model(folder, "llama", {"max_position_embeddings": 12})
    return model, folder / "llama/generation_config.json"


def test_a_completion_past_the_context_is_not_silent(small):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A prompt and")
        generate(small[0], [[1, 2]], max_new_tokens=10, stop_tokens=[])
    with pytest.warns(UserWarning, match="have 13 tokens, and the model's context is 12"):
        generate(small[0], [[1, 2]], max_new_tokens=11, stop_tokens=[])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], []]}, "Prompt 1 must be .* at least one token"),
        ({"prompts": [1, 2]}, "Prompt 0 must be a list"),
        ({"prompts": ["text"]}, "Prompt 0 must be a list"),
        ({"prompts": [[37]]}, "has token 37"),
        ({"stop_tokens": 2}, "stop_tokens must be a list"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_new_tokens": 2**24}, "may be 16,777,216 long"),
        ({"max_new_tokens": [1, 2]}, "has 2 numbers, for 1 prompts"),
        ({"samples": 0}, "samples must be"),
        ({"rows": 0}, "rows must be"),
        ({"prompts": [[1, 2]], "max_prompt_length": 1}, "has 2 tokens, and max_prompt_length is 1"),
        ({"temperature": 1}, "needs a key"),
        ({"top_p": 0}, "top_p must be"),
    ],
)
def test_bad_input(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(
            tiny_model(tmp_path, "llama"), **{"prompts": [[1]], "max_new_tokens": 1} | arguments
        )
