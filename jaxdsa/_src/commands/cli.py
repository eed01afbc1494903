"""The command line."""

import argparse
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import get_args

import jax

from jaxdsa._src.commands.doctor import run_doctor
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ExchangeName
from jaxdsa._src.parallel.layouts import LayoutName
from jaxdsa._src.training.presets import PRESETS
from jaxdsa._src.training.signals import Stopped


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            sys.exit(0 if run_doctor() else 1)
        from jaxdsa._src.training.run import run_training  # `doctor` must start without Flax.

        run_training(options)
    except (ValueError, FloatingPointError, OSError) as error:
        sys.exit(f"jaxdsa: {error}")
    except Stopped as stopped:
        if jax.process_index() == 0:
            print(f"jaxdsa: {stopped}", file=sys.stderr)
        sys.exit(stopped.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxdsa", description="Long-context training in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Abbreviations would break as soon as a new option shares their prefix.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Train a byte-level language model of this library's layers.")
    command("doctor", "Show versions, devices and implementations, and check each operation.")
    train.add_argument(
        "files",
        nargs="*",
        type=pathlib.Path,
        metavar="FILE",
        help='UTF-8 text, or JSON Lines (.jsonl) with a "text" field; default: the Python docs',
    )

    def number(
        group: argparse._ActionsContainer, name: str, low: int, default: int | None, text: str
    ) -> None:
        group.add_argument(name, type=_at_least(low), default=default, metavar="N", help=text)

    train.add_argument(
        "--model",
        choices=PRESETS,
        help="DeepSeek-V3.2's layers (the default), V4's, or delta rule layers below a V3.2 one",
    )
    presets = dict.fromkeys(name for names in PRESETS.values() for name in names)
    train.add_argument(
        "--preset", choices=presets, help="default: small on a Hopper GPU, else tiny"
    )
    number(train, "--steps", 1, None, "steps of the sparse stage; default: the preset's")
    number(train, "--warmup-steps", 0, None, "steps before those, in which only the indexers learn")
    number(
        train, "--dense-steps", 0, None, "steps before both, with dense attention and no indexers"
    )
    number(train, "--seq-len", 2, None, "tokens in a row; default: the preset's")
    number(
        train, "--batch-size", 1, None, "rows in a step, over all devices; default: the preset's"
    )
    number(train, "--mtp-depth", 0, None, "further tokens to predict")
    number(train, "--seed", 0, None, "for the weights and the order of the text")
    train.add_argument(
        "--implementation",
        choices=get_args(Implementation),
        help="default: the kernels where they run",
    )
    train.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the computation; default: bfloat16 on an accelerator that has it, else float32",
    )

    saving = train.add_argument_group("saving")
    saving.add_argument(
        "--out",
        type=folder,
        metavar="DIR",
        help="for checkpoints and metrics; if it holds a run, that run is resumed",
    )
    number(saving, "--save-every", 1, None, "steps between checkpoints; default: as saved, or 200")

    mesh = train.add_argument_group("several devices")
    number(mesh, "--cp", 1, 1, "devices that share each row; on a CPU they are simulated")
    number(
        mesh, "--dp", 1, None, "groups of those; default: 1, or all devices of several processes"
    )
    mesh.add_argument("--layout", choices=get_args(LayoutName), default="zigzag")
    mesh.add_argument("--exchange", choices=get_args(ExchangeName), default="ring")

    cluster = train.add_argument_group("several processes", "Under Slurm's srun none is needed.")
    cluster.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    number(cluster, "--num-processes", 1, None, "how many processes take part")
    number(cluster, "--process-id", 0, None, "this one's number, from 0")
    cluster.add_argument(
        "--local-device-ids", type=device_ids, metavar="0,1,...", help="this one's GPUs"
    )
    return parser


def _at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {2**31 - 1}, got {text}")
        return int(text)

    return integer


def folder(text: str) -> pathlib.Path:
    if "://" in text or not text:
        raise argparse.ArgumentTypeError(f"must be the path of a folder, got {text!r}")
    return pathlib.Path(text).expanduser()


def device_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
