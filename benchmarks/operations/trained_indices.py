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

from jaxdsa._src.layers.common.layer import Shared
from jaxdsa._src.models.blocks import Choices, Packing
from jaxdsa.data import ByteTokenizer, prepare_data
from jaxdsa.training import Config, train

TOKENS, QUERIES, TOPK, STEPS = 32_768, 4096, 2048, 150


@jax.jit
def last_indices(model, tokens):
    (stacked,), x = model.stacks[0].blocks, model.embed_tokens(tokens).astype(model.options.dtype)
    packing = Packing(np.ones(tokens.shape, np.int32), None, None)
    for number in range(count := len(model.config.blocks)):
        block = jax.tree.map(lambda x, number=number: x[number], stacked)
        if number == count - 1:
            block.self_attn.config = dataclasses.replace(block.self_attn.config, index_topk=TOPK)
        x, aux = block(x, packing, Choices(), Shared())
    return aux.attention.indices


def main(target):
    sources = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with tempfile.TemporaryDirectory() as folder:
        text = pathlib.Path(folder, "text.txt")
        text.write_bytes(b"".join(source.read_bytes() for source in sources))
        model = train(Config([text], seq_len=TOKENS, batch_size=1, steps=STEPS, cache=folder)).model
        rows = prepare_data([text], ByteTokenizer(), seq_len=TOKENS, cache=folder)
        tokens = next(rows.held_out())().tokens
        indices = np.asarray(last_indices(model, tokens[None]))[:, -QUERIES:]
    np.save(target, indices)
    shared = np.mean([*map(np.isin, indices[0, 1:], indices[0])])
    print(f"A query shares {shared:.1%} of its keys with the one before.")


if __name__ == "__main__":
    main(*sys.argv[1:])
