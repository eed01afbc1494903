"""The commands' options."""

import argparse
import math
import os
import pathlib
from collections.abc import Callable
from typing import Any, get_args

from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ExchangeName
from jaxdsa._src.parallel.layouts import LayoutName
from jaxdsa._src.training.presets import PRESETS

Group = argparse._ActionsContainer
_TYPES = "float32", "bfloat16", "float16"


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxdsa", description="Long-context training in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Abbreviations would break as soon as a new option shares their prefix.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Fine-tune a published model, or train a small one on bytes.")
    _data(train.add_argument_group("data"))
    _model(train.add_argument_group("model"))
    _steps(train.add_argument_group("steps"))
    _output(train.add_argument_group("saving and reporting"))
    _devices(train.add_argument_group("devices", "A run takes dp * fsdp * ep * cp of them."))
    _cluster(train.add_argument_group("several processes", "Under Slurm's srun none is needed."))

    export = command("export", "Write a run's model as a folder that transformers opens.")
    export.add_argument("run", type=folder, metavar="RUN", help="the --out of jaxdsa train")
    export.add_argument("folder", type=folder, metavar="FOLDER", help="it must be new, or empty")
    export.add_argument("--from", dest="source", help="the run's source, if it has moved")
    export.add_argument(
        "--dtype", choices=_TYPES, help="default: float32 if the run's was, else the source's"
    )
    _generation(command("generate", "Continue a prompt with a checkpoint or a saved run."))
    command("doctor", "Show versions, devices and implementations, and check each operation.")
    return parser


def _data(group: Group) -> None:
    add = group.add_argument
    add(
        "files",
        nargs="*",
        type=pathlib.Path,
        metavar="FILE",
        help="text, .jsonl, .json or .parquet, also as .gz or .zst, or a folder of such files; "
        "default: the Python docs",
    )
    add(
        "--format", choices=["text", "json", "jsonl", "parquet"], help="default: by the file's name"
    )
    add(
        "--field",
        action="append",
        default=[],
        metavar="NAME",
        help='of the text or the chat; twice for a prompt and a completion; default: "text", '
        '"messages", or "prompt" and "completion"',
    )
    add("--held-out", type=pathlib.Path, metavar="FILE", help="default: a part of the data")
    _number(
        group, "--seq-len", 2, "tokens in a row; default: to fit the documents, or the preset's"
    )


def _model(group: Group) -> None:
    add = group.add_argument
    add("--from", dest="source", help="a checkpoint's folder, or its name on the Hugging Face hub")
    add("--revision", help="on the hub: a branch, a tag or a commit")
    add("--random-weights", action="store_true", default=None, help="take no weights from it")
    add("--trust-remote-code", action="store_true", help="run its tokenizer's own code")
    _number(group, "--lora", 1, "train only adapters of this rank")
    add(
        "--param-dtype",
        choices=_TYPES[:2],
        help="of the weights; default: float32, or bfloat16 under adapters that compute in it",
    )
    _real(group, "--rope-theta", "another rotary base, for a longer context")
    _real(group, "--yarn", "stretch the model's original context by this factor")
    _number(group, "--mtp-depth", 0, "further tokens to predict")
    _number(group, "--sparse-topk", 1, "give a dense model indexers that select so many rows")
    _number(group, "--sparse-block", 1, "in blocks of so many; default: a 16th of them, up to 128")
    add(
        "--model",
        choices=PRESETS,
        help="without --from: DeepSeek-V3.2's layers (the default), V4's, or delta rule layers "
        "below a V3.2 one",
    )
    presets = dict.fromkeys(name for names in PRESETS.values() for name in names)
    add("--preset", choices=presets, help="its size; default: small on a Hopper GPU, else tiny")


def _steps(group: Group) -> None:
    length = group.add_mutually_exclusive_group()
    _number(length, "--steps", 1, "steps of the last stage; default: one epoch, or the preset's")
    _real(length, "--epochs", "the same, as passes over the data")
    _number(
        group,
        "--warmup-steps",
        0,
        "steps before those, in which only the indexers learn; default with --sparse-topk: 200",
    )
    _number(group, "--dense-steps", 0, "steps before both, with dense attention and no indexers")
    _number(group, "--batch-size", 1, "rows in a step, over all devices and micro-batches")
    _number(group, "--accumulate", 1, "micro-batches that a step is divided into", default=1)
    _real(group, "--learning-rate", "default: 2e-5, 2e-4 with --lora, or the preset's", "--lr")
    _real(group, "--indexer-learning-rate", "during --warmup-steps; default with --from: 1e-3")
    _number(group, "--lr-warmup-steps", 0, "in which it rises; default: a twentieth of each stage")
    _real(group, "--weight-decay", "of the matrices that learn; default: 0", takes_zero=True)
    _real(group, "--clip", "the largest gradient norm, or 0 for any; default: 1", takes_zero=True)
    _number(group, "--seed", 0, "for fresh weights and the order of the data")


def _output(group: Group) -> None:
    add = group.add_argument
    add(
        "--out",
        type=folder,
        metavar="DIR",
        help="for checkpoints and metrics; if it holds a run, that run is resumed",
    )
    _number(group, "--save-every", 1, "steps between checkpoints; default: as saved, or 200")
    _number(group, "--eval-every", 1, "steps between held-out losses; default with --from: 100")
    add("--tensorboard", action="store_true", help="also write the metrics to DIR/tensorboard")
    _number(group, "--sample-tokens", 0, "of the sample at the end; default: 48", default=48)
    _cache(group)


def _generation(group: Group) -> None:
    add = group.add_argument
    add("model", metavar="SOURCE_OR_RUN", help="a checkpoint's folder or name, or a run's --out")
    add(
        "--prompt",
        required=True,
        metavar="TEXT",
        help="the user's turn, if there is a chat template",
    )
    add("--raw", action="store_true", help="continue the text, and apply no template")
    _number(group, "--max-new-tokens", 1, "default: 256", default=256)
    _real(group, "--temperature", "default: 0, which takes the likeliest token", takes_zero=True)
    _number(group, "--top-k", 1, "draw among so many of the likeliest tokens")
    _real(group, "--top-p", "draw among the likeliest tokens that reach this probability")
    _number(group, "--seed", 0, "for the draws", default=0)
    add("--revision", help="on the hub: a branch, a tag or a commit")
    add("--from", dest="source", help="a run's source, if it has moved")
    add("--trust-remote-code", action="store_true", help="run the tokenizer's own code")
    add("--dtype", choices=_TYPES, help="of the computation, as in train")
    _number(group, "--fsdp", 1, "devices that divide the weights", default=1)
    _cache(group)
    group.set_defaults(temperature=0.0, top_p=1.0)


def _cache(group: Group) -> None:
    group.add_argument(
        "--cache",
        type=folder,
        default=os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxdsa"),
        metavar="DIR",
        help="for tokenised rows and compiled programs; default: %(default)s",
    )


def _devices(group: Group) -> None:
    add = group.add_argument
    _number(group, "--cp", 1, "devices that share each row; on a CPU they are simulated", default=1)
    _number(group, "--ep", 1, "groups of those that divide the experts and the batch", default=1)
    _number(group, "--fsdp", 1, "groups of those that divide the weights and the batch", default=1)
    _number(group, "--dp", 1, "copies of all that; default: 1, or all devices of several processes")
    add("--layout", choices=get_args(LayoutName), default="zigzag")
    add("--exchange", choices=get_args(ExchangeName), default="ring")
    add(
        "--remat",
        choices=["none", "blocks", "all"],
        help="what is recomputed; blocks keeps attention's outputs; default with --from: blocks",
    )
    add(
        "--implementation", choices=get_args(Implementation), help="default: kernels where they run"
    )
    add(
        "--dtype",
        choices=_TYPES,
        help="of the computation; default: bfloat16 on an accelerator that has it, else float32",
    )


def _cluster(group: Group) -> None:
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    _number(group, "--num-processes", 1, "how many processes take part")
    _number(group, "--process-id", 0, "this one's number, from 0")
    group.add_argument(
        "--local-device-ids", type=device_ids, metavar="0,1,...", help="this one's GPUs"
    )


def _number(group: Group, name: str, lowest: int, text: str, default: int | None = None) -> None:
    group.add_argument(name, type=_at_least(lowest), default=default, metavar="N", help=text)


def _real(group: Group, name: str, text: str, *aliases: Any, takes_zero: bool = False) -> None:
    def number(typed: str) -> float:
        if not (0 < float(typed) < math.inf or (takes_zero and float(typed) == 0)):
            raise argparse.ArgumentTypeError(f"must be {'0 or ' * takes_zero}positive, got {typed}")
        return float(typed)

    group.add_argument(name, *aliases, type=number, metavar="X", help=text)


def _at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {2**31 - 1}, got {text}")
        return int(text)

    return integer


def folder(text: str) -> pathlib.Path:
    if "://" in text or not text:
        raise argparse.ArgumentTypeError(f"must be the path of a folder, got {text!r}")
    return pathlib.Path(os.path.expanduser(text))


def device_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
