"""`jaxdsa train`, from its options to the held-out loss."""

import argparse
import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.device import target_device
from jaxdsa._src.layers.attention_base import Stage
from jaxdsa._src.ops.implementation import choose
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.training.batches import Batcher, Cursor
from jaxdsa._src.training.corpus import Corpus, Reader
from jaxdsa._src.training.devices import CONTEXT_AXIS, DATA_AXIS, start_mesh
from jaxdsa._src.training.loop import Meter, StageTrainer, evaluate
from jaxdsa._src.training.model import LanguageModel
from jaxdsa._src.training.presets import PRESETS
from jaxdsa._src.training.settings import Progress, settings_for
from jaxdsa._src.training.signals import StopAfter, Stopped, deferred_signals
from jaxdsa._src.training.text import python_documentation, read_documents

if TYPE_CHECKING:
    from jaxdsa._src.training.folder import RunFolder

_STEPS_BETWEEN_READINGS = 5  # Each reading makes the host wait for the device.


def run_training(options: argparse.Namespace) -> None:
    if options.save_every and not options.out:
        raise ValueError("--save-every needs --out.")
    mesh = start_mesh(options)
    with contextlib.ExitStack() as stack:
        folder = None
        if options.out:
            from jaxdsa._src.training.folder import open_folder  # Orbax takes a second to import.

            folder = stack.enter_context(open_folder(options.out))
        run = _Run(options, mesh, folder)
        with jax.set_mesh(mesh):
            with deferred_signals() as stop_after:
                run.train(stop_after)
            run.report_held_out()


class _Run:
    def __init__(
        self, options: argparse.Namespace, mesh: jax.sharding.Mesh, folder: "RunFolder | None"
    ) -> None:
        """Everything that can be refused is checked before the model is made."""
        device, saved = mesh.devices.flat[0], folder.progress() if folder else None
        dtype = jnp.dtype(
            options.dtype or ("bfloat16" if target_device().has_bfloat16 else "float32")
        )
        implementation = choose(
            "jaxdsa train",
            options.implementation,
            "xla",
            lambda _: "mosaic_gpu",
            lambda _: "the kernels need a 16-bit --dtype" if dtype.itemsize > 2 else None,
        )
        settings = settings_for(options, mesh.shape[DATA_AXIS], saved.settings if saved else None)
        from_files: Reader = functools.partial(read_documents, options.files)
        corpus = Corpus(from_files if options.files else python_documentation, settings.seq_len)
        if saved and saved.text_digest != corpus.digest:
            raise ValueError(
                f"{options.out} holds a run on other text. Give the same files in the same order, "
                "or choose another --out."
            )
        self.folder, self.out, self.dtype = folder, options.out, dtype
        self.save_every = options.save_every or (saved.save_every if saved else None) or 200
        self.setup = (
            f"--cp {options.cp} --dp {mesh.shape[DATA_AXIS]} --layout {options.layout} "
            f"--exchange {options.exchange} --dtype {dtype}"
        )
        self.corpus, self.settings = corpus, settings
        self.step, self.cursor = (saved.step, saved.cursor) if saved else (0, Cursor())
        self.preset = PRESETS[settings.model][settings.preset]
        sizes = settings.batch_size, settings.seq_len, settings.padded_to
        self.batcher = Batcher(*sizes, options.cp, options.layout)
        cp = ContextParallel(
            CONTEXT_AXIS, layout=options.layout, exchange=options.exchange, batch_axis=DATA_AXIS
        )

        @jax.jit(out_shardings=jax.NamedSharding(mesh, jax.P()))
        def new_model() -> LanguageModel:
            common: dict[str, Any] = {"dtype": dtype, "cp": cp, "implementation": implementation}
            rngs = nnx.Rngs(settings.seed)
            return LanguageModel(self.preset, mtp_depth=settings.mtp_depth, rngs=rngs, **common)

        self.model = new_model()
        size = sum(parameter.size for parameter in jax.tree.leaves(self.model))
        source = "" if options.files else " of Python's documentation"
        _say(f"text: {corpus.size:,} bytes{source}, in {corpus.pieces:,} pieces")
        _say(
            f"model: {settings.model} {settings.preset}, {size:,} parameters, "
            f"{settings.batch_size} rows of {settings.seq_len} tokens a step"
        )
        _say(f"devices: {mesh.size} x {device.device_kind}, {cp.layout}, {cp.exchange}")
        _say(f"implementation: {implementation}, {dtype}")
        if saved:
            longer = ", on a longer schedule" if settings != saved.settings else ""
            _say(f"resuming after step {saved.step} of {settings.last_step}{longer}")
            if saved.setup not in (None, self.setup):
                _say(f"it was saved with {saved.setup}, and goes on with {self.setup}")

    def train(self, stop_after: StopAfter) -> None:
        settings, first = self.settings, 1
        lengths: dict[Stage, int] = {
            "dense": settings.dense_steps,
            "warmup": settings.warmup_steps,
            "sparse": settings.steps,
        }
        for stage, length in lengths.items():
            steps, first = range(first, first + length), first + length
            if not steps or self.step > steps[-1]:
                continue
            if stage == "warmup" and self.step < steps[0]:
                self._report_selection("before the warm-up")
            self._train_stage(stage, steps, stop_after)
            if settings.warmup_steps and stage != "dense":
                self._report_selection("after the warm-up" if stage == "warmup" else "at the end")

    def report_held_out(self) -> None:
        means = self._evaluate("sparse")
        if self.folder:
            self.folder.record([{"step": self.step, "stage": "held_out", **means}])
        for depth in range(1, self.settings.mtp_depth + 1):
            _say(f"multi-token loss at depth {depth}: {means[f'mtp{depth}']:.4f}")
        _say(f"byte entropy: {self.corpus.byte_entropy():.4f} nats")
        bits = means["loss"] / math.log(2)
        _say(f"held-out loss: {means['loss']:.4f} nats ({bits:.3f} bits) per byte")

    def _train_stage(self, stage: Stage, steps: range, stop_after: StopAfter) -> None:
        settings, folder = self.settings, self.folder
        trainer = StageTrainer(self.model, stage, len(steps), self.preset.learning_rate, self.dtype)
        del self.model  # So that restoring frees the fresh weights.
        if folder:
            if self.step in steps:
                trainer.arrays = folder.restore(self.step, trainer.arrays)
            folder.resume_at(self.step)
        left = range(self.step + 1, steps.stop)
        batches = self.batcher.training(self.corpus, settings.seed, self.cursor)
        meter = Meter(stage, steps, len(steps) - len(left), settings.batch_size * settings.seq_len)
        with meter.bar:
            for step, (batch, cursor) in zip(left, batches, strict=False):
                meter.add(step, trainer.step(batch))
                self.step, self.cursor = step, cursor
                stop = stop_after(step)
                due = stop or step % self.save_every == 0 or step == steps[-1]
                if folder:
                    folder.check_save()
                if not due and (step - left[0]) % _STEPS_BETWEEN_READINGS:
                    continue
                lines = meter.read()
                if folder:
                    folder.record(lines)
                if folder and due:
                    place = self.corpus.digest, step, cursor
                    progress = Progress(settings, *place, self.save_every, self.setup)
                    folder.save(progress, trainer.arrays)
                if folder and (stop or step == steps[-1]):
                    folder.wait_for_save()
                if stop:
                    saved = f"It is saved in {self.out}: run the same command to resume."
                    outcome = saved if folder else "Nothing is saved without --out."
                    raise Stopped(stop, f"after step {step}. {outcome}")
        self.model = trainer.model

    def _evaluate(self, stage: Stage) -> dict[str, float]:
        return evaluate(self.model, stage, self.batcher.once(self.corpus.held_out()))

    def _report_selection(self, when: str) -> None:
        means = self._evaluate("warmup")
        if means["random"]:
            _say(f"captured share {when}: {means['captured']:.3f} (random: {means['random']:.3f})")
        else:
            _say(f"captured share {when}: 1 (no held-out piece is longer than the selection)")


def _say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)
