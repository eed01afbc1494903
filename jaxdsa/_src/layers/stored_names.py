"""What checkpoints call a layer's parameters."""

_LEAVES = {"kernel": "weight", "scale": "weight"}
_V4_IN_TRANSFORMERS = {
    "indexer.compressor.": "compressor.indexer.",
    "indexer.q_b_proj.": "compressor.indexer.q_b_proj.",
    "indexer.weights_proj.": "compressor.indexer.scorer.weights_proj.",
}
_V4_PUBLISHED = {
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "gate_proj": "wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
}


def stored_names(path: list[str], layer: int, *, v4: bool) -> list[str]:
    """The name in transformers, then for V4 the published one."""
    path = [*path[:-1], _LEAVES.get(path[-1], path[-1])]
    name, prefix = ".".join(path), f"model.layers.{layer}.self_attn."
    if not v4:
        return [prefix + name]
    for ours, theirs in _V4_IN_TRANSFORMERS.items():
        if name.startswith(ours):
            name = theirs + name.removeprefix(ours)
    published = ".".join(_V4_PUBLISHED.get(part, part) for part in path)
    published = published.replace("compressor.kv_norm", "compressor.norm")
    return [prefix + name, f"layers.{layer}.attn.{published}"]
