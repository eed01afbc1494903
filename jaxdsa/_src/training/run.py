"""`jaxdsa train`, from its options to the held-out loss."""

import argparse
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.ops.implementation import choose, kernels_run_here
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.layouts import length_multiple
from jaxdsa._src.sequence.checks import check_choice
from jaxdsa._src.training.batches import Batcher, Corpus
from jaxdsa._src.training.devices import CONTEXT_AXIS, DATA_AXIS, start_mesh
from jaxdsa._src.training.loop import evaluate, say, train
from jaxdsa._src.training.model import LanguageModel
from jaxdsa._src.training.presets import PRESETS, Preset
from jaxdsa._src.training.text import python_documentation, read_documents


def run_training(options: argparse.Namespace) -> None:
    documents = read_documents(options.files) if options.files else python_documentation()
    mesh = start_mesh(options)
    device = mesh.devices.flat[0]
    name = options.preset or ("small" if kernels_run_here() else "tiny")
    check_choice(f"--preset for --model {options.model}", name, PRESETS[options.model])
    preset = PRESETS[options.model][name]
    dtype = jnp.dtype("float32" if device.platform == "cpu" else "bfloat16")
    implementation = choose("jaxdsa train", options.implementation, dtype)
    batcher = _batcher(options, preset, mesh)
    corpus = Corpus.of(documents, batcher.length)
    cp = ContextParallel(
        CONTEXT_AXIS, layout=options.layout, exchange=options.exchange, batch_axis=DATA_AXIS
    )

    @jax.jit(out_shardings=jax.NamedSharding(mesh, jax.P()))
    def new_model() -> LanguageModel:
        settings: dict[str, Any] = {"dtype": dtype, "cp": cp, "implementation": implementation}
        return LanguageModel(
            preset, mtp_depth=options.mtp_depth, rngs=nnx.Rngs(options.seed), **settings
        )

    def report_selection(when: str) -> None:
        means = evaluate(model, "warmup", batcher.once(corpus.held_out))
        if means["random"]:
            say(f"captured share {when}: {means['captured']:.3f} (random: {means['random']:.3f})")
        else:
            say(f"captured share {when}: 1 (no held-out piece is longer than the selection)")

    with jax.set_mesh(mesh):
        model = new_model()
        size = sum(parameter.size for parameter in jax.tree.leaves(model))
        source = "" if options.files else " of Python's documentation"
        say(f"text: {len(documents):,} documents{source}, {sum(map(len, documents)):,} bytes")
        say(
            f"model: {options.model} {name}, {size:,} parameters, "
            f"{batcher.rows} rows of {batcher.length} tokens a step"
        )
        say(f"devices: {mesh.size} x {device.device_kind}, {cp.layout}, {cp.exchange}")
        say(f"implementation: {implementation}, {dtype}")
        batches = batcher.shuffled_forever(corpus.training, options.seed)
        if options.dense_steps:
            train(model, "dense", batches, options.dense_steps, preset.learning_rate)
        if options.warmup_steps:
            report_selection("before the warm-up")
            train(model, "warmup", batches, options.warmup_steps, preset.learning_rate)
            report_selection("after the warm-up")
        train(model, "sparse", batches, options.steps or preset.steps, preset.learning_rate)
        if options.warmup_steps:
            report_selection("at the end")
        means = evaluate(model, "sparse", batcher.once(corpus.held_out))
    for depth in range(1, options.mtp_depth + 1):
        say(f"multi-token loss at depth {depth}: {means[f'mtp{depth}']:.4f}")
    say(f"byte entropy: {corpus.byte_entropy():.4f} nats")
    say(
        f"held-out loss: {means['loss']:.4f} nats ({means['loss'] / math.log(2):.3f} bits) per byte"
    )


def _batcher(options: argparse.Namespace, preset: Preset, mesh: jax.sharding.Mesh) -> Batcher:
    """The preset's sizes grow to fit the mesh. Sizes that the user gave are refused instead."""

    def fitted(option: str, given: int | None, default: int, multiple: int, reason: str) -> int:
        size = given or default
        fitting = size + -size % multiple
        if given and fitting != given:
            raise ValueError(
                f"{option} must be a multiple of {multiple} for {reason}; try {fitting}."
            )
        return fitting

    multiple, replicas = length_multiple(options.layout, options.cp), mesh.shape[DATA_AXIS]
    layout = f"the {options.layout} layout with --cp {options.cp}"
    return Batcher(
        fitted("--batch-size", options.batch_size, preset.rows, replicas, f"--dp {replicas}"),
        fitted("--seq-len", options.seq_len, preset.length, multiple, layout),
        options.cp,
        options.layout,
    )
