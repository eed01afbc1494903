"""The command line."""

import io
import sys
from collections.abc import Sequence

import jax

from jaxdsa._src.commands.doctor import run_doctor
from jaxdsa._src.commands.options import new_parser
from jaxdsa._src.training.signals import Stopped


def main(arguments: Sequence[str] | None = None) -> None:
    options = new_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported here, since `doctor` must start without Flax.
        if options.command == "train":
            from jaxdsa._src.training.run import run_training

            run_training(options)
        elif options.command == "export":
            from jaxdsa._src.training.export import run_export

            run_export(options)
        elif options.command == "generate":
            from jaxdsa._src.commands.generate import run_generation

            run_generation(options)
        else:
            sys.exit(0 if run_doctor() else 1)
    except (ValueError, FloatingPointError, OSError) as error:
        sys.exit(f"jaxdsa: {error}")
    except Stopped as stopped:
        if jax.process_index() == 0:
            print(f"jaxdsa: {stopped}", file=sys.stderr)
        sys.exit(stopped.status)
    except KeyboardInterrupt:
        sys.exit(130)
