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
from training_step import new_run

TOKENS, QUERIES, TOPK, STEPS = 32_768, 4096, 2048, 150


@jax.jit
def last_indices(model, tokens):
    x = model.embed(tokens)
    for block in model.blocks:
        x, aux = block(x)
    return aux.indices


def main(target):
    sources = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with tempfile.NamedTemporaryFile(suffix=".txt") as text:
        text.write(b"".join(source.read_bytes() for source in sources))
        text.flush()
        run, mesh = new_run(text.name, f"--seq-len={TOKENS}", "--batch-size=1", f"--steps={STEPS}")
        with jax.set_mesh(mesh):
            run.train()
            layer = run.model.blocks[-1].attention
            layer.config = dataclasses.replace(layer.config, index_topk=TOPK)
            tokens = next(iter(run.batcher.once(run.corpus.held_out()))).tokens
            indices = np.asarray(last_indices(run.model, tokens))[:, -QUERIES:]
    np.save(target, indices)
    shared = np.mean([*map(np.isin, indices[0, 1:], indices[0])])
    print(f"A query shares {shared:.1%} of its keys with the one before.")


if __name__ == "__main__":
    main(*sys.argv[1:])
