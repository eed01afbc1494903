"""What a run will do. All that can be refused is checked here, before any weight is read."""

import argparse
import sys
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxdsa._src.base.device import default_dtype
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.layers.attention.base import Stage
from jaxdsa._src.models.model import ModelOptions
from jaxdsa._src.ops.implementation import choose
from jaxdsa._src.parallel.layouts import length_multiple
from jaxdsa._src.training import memory
from jaxdsa._src.training.batches import Feeder
from jaxdsa._src.training.blueprint import Blueprint, model_config
from jaxdsa._src.training.data.choice import Rows, byte_rows, token_rows
from jaxdsa._src.training.data.packed import RowShape
from jaxdsa._src.training.devices import context_parallel, typed, weight_axes
from jaxdsa._src.training.flops import break_even
from jaxdsa._src.training.loop import StageTrainer
from jaxdsa._src.training.optimizer import state_shapes
from jaxdsa._src.training.origin import check_installed, open_source
from jaxdsa._src.training.settings import Progress, fitted_to_data, settings_for

REMAT = {"none": False, "blocks": True, "all": "all"}
_LONGEST_DEFAULT = 32_768


class Plan:
    """It is made under the mesh, and says what it has decided."""

    def __init__(
        self, options: argparse.Namespace, mesh: jax.sharding.Mesh, saved: Progress | None
    ) -> None:
        self.options, self.mesh, self.saved = options, mesh, saved
        dtype = options.dtype or default_dtype()
        self.setup = (
            f"{typed(mesh.shape)} --layout {options.layout} --exchange {options.exchange} "
            f"--dtype {dtype}"
        )
        self._path = choose(
            "jaxdsa train",
            options.implementation,
            "xla",
            lambda _: "mosaic_gpu",
            lambda _: "the kernels need a 16-bit --dtype" if dtype == "float32" else None,
        )
        before, replicas, checkpoint = saved and saved.settings, mesh.size // options.cp, None
        self.settings = settings_for(options, replicas, dtype, before)
        if self.settings.source is not None:
            check_installed("--from", "tune", "transformers", "jinja2")
            checkpoint, self.settings = open_source(self.settings, before)
        self._remat = REMAT[options.remat or ("blocks" if checkpoint else "none")]
        self.blueprint = self._blueprint(checkpoint, dtype)
        self.rows = self._rows(checkpoint)
        self.settings = fitted_to_data(self.settings, options, replicas, self.rows, before)
        self.blueprint.settings = settings = self.settings
        cp, rows = self.blueprint.options.cp, settings.batch_size // options.accumulate
        assert cp is not None
        sizes = rows, settings.seq_len, settings.padded_to, 1 + settings.mtp_depth
        self.feeder = Feeder(*sizes, cp, mesh)
        self._announce()
        self.trainers = self._trainers(rows // replicas)

    def _blueprint(self, checkpoint: Checkpoint | None, dtype: str) -> Blueprint:
        settings, mesh = self.settings, self.mesh
        source, config = model_config(settings, checkpoint)
        experts = max(getattr(block.mlp, "num_experts", 0) for block in config.all_blocks)
        # The kernels may decline one layer of a published model. That one alone then warns.
        implementation: Any = self.options.implementation or (
            "xla" if self._path == "xla" else None
        )
        options = ModelOptions(
            dtype=jnp.dtype(dtype),
            param_dtype=jnp.dtype(settings.param_dtype),
            cp=context_parallel(self.options, mesh, experts),
            implementation=implementation,
            fsdp_axes=weight_axes(mesh),
        )
        blueprint = Blueprint(settings, source, config, options, self._remat)
        if (settings.warmup_steps or settings.dense_steps) and not blueprint.selects:
            raise ValueError(
                "--warmup-steps and --dense-steps are stages of a model with indexers, and this "
                "has none. The learning rate's warm-up is --lr-warmup-steps."
            )
        learning = blueprint.learning()
        held = memory.held_bytes([blueprint.shapes, learning, state_shapes(learning)])
        memory.check_weights_fit(held, memory.capacity(mesh), settings)
        return blueprint

    def _rows(self, checkpoint: Checkpoint | None) -> Rows:
        options, settings = self.options, self.settings
        rows: Rows
        if checkpoint is None:
            rows = byte_rows(options, settings.seq_len, settings.padded_to)
        else:
            context = self.blueprint.fields.get("max_position_embeddings") or 2**31
            longest = context if settings.yarn else min(context, _LONGEST_DEFAULT)
            multiple = length_multiple(options.layout, options.cp)
            shape = RowShape(settings.seq_len or None, longest, multiple, settings.padded_to)
            rows = token_rows(options, checkpoint, self.blueprint.config.vocab_size, shape)
            if min(settings.seq_len, rows.summary["longest"]) > context and not settings.rope_theta:
                say(
                    f"jaxdsa: warning: documents reach past the model's context of {context:,} "
                    "tokens. --yarn or --rope-theta stretches it.",
                    sys.stderr,
                )
            if settings.sparse_topk:
                self._warn_if_dense_is_faster(min(rows.length, rows.summary["longest"]))
        if self.saved and self.saved.text_digest != rows.digest:
            raise ValueError(
                f"{options.out} holds a run on other text. Give the same files in the same order, "
                "or choose another --out."
            )
        return rows

    def _warn_if_dense_is_faster(self, longest: int) -> None:
        needed = min(break_even(x) for x in self.blueprint.config.blocks if x.selects)
        if longest < needed:
            say(
                "jaxdsa: warning: on an H100, this selection beats dense attention only from about "
                f"{needed:,} tokens on, and these documents reach {longest:,}.",
                sys.stderr,
            )

    def _announce(self) -> None:
        options, settings, saved, blueprint = (
            self.options,
            self.settings,
            self.saved,
            self.blueprint,
        )
        size = sum(like.size for like in blueprint.shapes.values())
        learning = sum(like.size for like in blueprint.learning().values())
        name = f"{settings.model} {settings.preset}"
        if settings.source:
            name = f"{settings.source} at {settings.revision}"
            name += " with random weights" * settings.random_weights
        say(self.rows.describe())
        say(
            f"model: {name}, {size:,} parameters, "
            f"{settings.batch_size} rows of {settings.seq_len} tokens a step"
        )
        adapters = f" with adapters of rank {settings.lora}" * (settings.lora > 0)
        say(
            f"training: {learning:,} parameters{adapters}, for {settings.last_step:,} steps, at a "
            f"learning rate of {settings.learning_rate:g}"
        )
        kind = self.mesh.devices.flat[0].device_kind
        say(f"devices: {self.mesh.size} x {kind}, {options.layout}, {options.exchange}")
        say(f"implementation: {self._path}, {blueprint.options.dtype}")
        if saved:
            longer = ", on a longer schedule" * (settings.steps > saved.settings.steps)
            say(f"resuming after step {saved.step} of {settings.last_step}{longer}")
            if saved.setup not in (None, self.setup):
                say(f"it was saved with {saved.setup}, and goes on with {self.setup}")

    def _trainers(self, rows_each: int) -> dict[Stage, StageTrainer]:
        """From the stage of the saved step on. Each that has steps left is compiled."""
        step, stages = self.saved.step if self.saved else 0, self.blueprint.stages
        trainers = {
            stage: StageTrainer(self.blueprint, stage, self.feeder, self.options.accumulate)
            for stage, steps in stages.items()
            if step <= steps[-1]
        }
        programs = [x.program for stage, x in trainers.items() if step < stages[stage][-1]]
        if programs:
            planned, room = max(map(memory.planned_bytes, programs)), memory.capacity(self.mesh)
            memory.check_step_fits(planned, room, rows_each, self.options, self._remat)
            say(f"memory: {memory.in_words(planned)} of each device's {memory.in_words(room)}")
        return trainers


def say(line: str, stream: Any = None) -> None:
    if jax.process_index() == 0:
        tqdm.write(line, stream or sys.stdout)
        (stream or sys.stdout).flush()
