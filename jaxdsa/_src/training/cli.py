"""The command line."""

import argparse
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import get_args

from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import Exchange
from jaxdsa._src.parallel.layouts import LayoutName
from jaxdsa._src.training.presets import PRESETS
from jaxdsa._src.training.run import run_training


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        run_training(options)
    except (ValueError, FloatingPointError) as error:
        sys.exit(f"jaxdsa: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxdsa", description="Long-context training in JAX.")
    summary = "Train a byte-level language model of this library's layers."
    # Abbreviations would break as soon as a new option shares their prefix.
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train", help=summary, description=summary, allow_abbrev=False
    )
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
        default="dsa",
        help="DeepSeek-V3.2's layers, V4's, or delta rule layers below a V3.2 one",
    )
    presets = dict.fromkeys(name for names in PRESETS.values() for name in names)
    train.add_argument(
        "--preset", choices=presets, help="default: small on a Hopper GPU, else tiny"
    )
    number(train, "--steps", 1, None, "steps of the sparse stage; default: the preset's")
    number(train, "--warmup-steps", 0, 0, "steps before those, in which only the indexers learn")
    number(train, "--dense-steps", 0, 0, "steps before both, with dense attention and no indexers")
    number(train, "--seq-len", 2, None, "tokens in a row; default: the preset's")
    number(
        train, "--batch-size", 1, None, "rows in a step, over all devices; default: the preset's"
    )
    number(train, "--mtp-depth", 0, 0, "further tokens to predict")
    number(train, "--seed", 0, 0, "for the weights and the order of the text")
    train.add_argument(
        "--implementation",
        choices=get_args(Implementation),
        help="default: the kernels where they run",
    )

    mesh = train.add_argument_group("several devices")
    number(mesh, "--cp", 1, 1, "devices that share each row; on a CPU they are simulated")
    number(
        mesh, "--dp", 1, None, "groups of those; default: 1, or all devices of several processes"
    )
    mesh.add_argument("--layout", choices=get_args(LayoutName), default="zigzag")
    mesh.add_argument("--exchange", choices=get_args(Exchange), default="ring")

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


def device_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
