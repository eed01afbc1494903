"""Trains `jaxdsa train`'s small model on rows of 32,768 bytes of Python's own source.

Writes the top 2,048 of its last indexer, for a held-out row's last 4,096 tokens, to the given file.
"""

import dataclasses
import pathlib
import sys
import sysconfig
import tempfile

import jax
import numpy as np

from jaxdsa._src.commands import cli
from jaxdsa._src.models.blocks import Choices, Packing
from jaxdsa._src.training.batches import split_codes
from jaxdsa._src.training.data.byte_rows import ByteRows, reader_of
from jaxdsa._src.training.data.files import find_files
from jaxdsa._src.training.devices import weights_mesh
from jaxdsa._src.training.export import model_of_run

TOKENS, QUERIES, TOPK, STEPS = 32_768, 4096, 2048, 150


@jax.jit
def last_indices(model, tokens):
    (stacked,), x = model.stacks[0].blocks, model.embed_tokens(tokens).astype(model.options.dtype)
    packing = Packing(np.ones(tokens.shape, np.int32), None, None)
    for number in range(count := len(model.config.blocks)):
        block = jax.tree.map(lambda x, number=number: x[number], stacked)
        if number == count - 1:
            block.self_attn.config = dataclasses.replace(block.self_attn.config, index_topk=TOPK)
        x, (aux, _) = block(x, packing, Choices())
    return aux.indices


def main(target):
    sources = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with tempfile.TemporaryDirectory() as folder:
        text, run = pathlib.Path(folder, "text.txt"), pathlib.Path(folder, "run")
        text.write_bytes(b"".join(source.read_bytes() for source in sources))
        sizes = f"--seq-len={TOKENS}", "--batch-size=1", f"--steps={STEPS}"
        cli.main(["train", str(text), *sizes, f"--out={run}"])
        rows = ByteRows(reader_of(find_files([text], None), ()), None, TOKENS, 1)
        tokens, _ = split_codes(next(rows.held_out(1))())
        with jax.set_mesh(weights_mesh(1)):
            model, _ = model_of_run(run, None, "bfloat16")
            model.set_attributes(stage="sparse")
            indices = np.asarray(last_indices(model, tokens[None]))[:, -QUERIES:]
    np.save(target, indices)
    shared = np.mean([*map(np.isin, indices[0, 1:], indices[0])])
    print(f"A query shares {shared:.1%} of its keys with the one before.")


if __name__ == "__main__":
    main(*sys.argv[1:])
