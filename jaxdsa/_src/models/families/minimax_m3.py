"""MiniMax-M3: each key head attends to its own selection of large blocks."""

import dataclasses
from collections.abc import Iterable

from jaxdsa._src.layers.feed_forward.config import ExpertsConfig, MlpConfig
from jaxdsa._src.layers.indexer.config import MaxIndexerConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.families import llama
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import Fields, entry_of, mlp_of, refuse
from jaxdsa._src.models.tensors import Stored, renamed, replacing

# Published files nest the indexer's fields under other names. transformers saves them flat.
_NESTED = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
_EXPERTS = {".mlp.gate.e_": ".mlp.e_", ".mlp.": ".block_sparse_moe."}
_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def _is_second_kind(
    fields: Fields, layer: int, name: str, choices: tuple[str, str], flags: list[int]
) -> bool:
    """Whether a layer is of the second kind, by the list of types or else by published flags."""
    if fields.get(name):
        return entry_of(name, fields[name], layer, choices) == choices[1]
    if not isinstance(flags, list):
        raise ValueError(f"The flags that stand for {name} must be a list, got {flags!r}.")
    return bool(entry_of(f"The list that stands for {name}", flags, layer))


def _attention(fields: Fields, layer: int) -> Config:
    own = {"qk_norm": "zero_centered", "head_dim": 128, "partial_rotary_factor": 1.0}
    config = llama.attention({"rope_theta": 5e6} | fields, layer, **own)
    nested = fields.get("sparse_attention_config") or {}
    kinds = "full_attention", "indexed_attention"
    flags = nested.get("sparse_attention_freq", [0] * (layer + 1))
    if not _is_second_kind(fields, layer, "layer_types", kinds, flags):
        return config
    fields = fields | {ours: nested[theirs] for theirs, ours in _NESTED.items() if theirs in nested}
    indexer = MaxIndexerConfig(
        topk=fields["index_topk_blocks"] * fields["index_block_size"],
        block_size=fields["index_block_size"],
        num_heads=fields["index_n_heads"],
        head_dim=fields["index_head_dim"],
        local_blocks=fields["index_local_blocks"],
        rotary=config.rotary,
        norm_eps=fields["rms_norm_eps"],
    )
    return dataclasses.replace(config, indexer=indexer)


def _mlp_or_experts(fields: Fields, layer: int) -> MlpConfig | ExpertsConfig:
    refuse(fields, "router_jitter_noise")
    activation = {name: fields[name] for name in ("swiglu_limit", "swiglu_alpha")}
    flags = fields.get("moe_layer_freq") or [1] * (layer + 1)
    if not _is_second_kind(fields, layer, "mlp_layer_types", ("dense", "sparse"), flags):
        return mlp_of(fields, "dense_intermediate_size").clipped(**activation)
    return ExpertsConfig(
        expert=mlp_of(fields).clipped(**activation),
        num_experts=fields["num_local_experts"],
        num_experts_per_tok=fields["num_experts_per_tok"],
        shared_size=fields["shared_intermediate_size"],
        scoring_func="sigmoid",
        selects_by="biased_scores",
        routed_scaling_factor=fields["routed_scaling_factor"],
    )


def _tensors(config: Config, parameters: Iterable[str]) -> list[Stored]:
    return renamed(parameters, {"indexer.": "index_"}, True)


FAMILIES = {
    "minimax_m3_vl_text": Family(
        attention=_attention,
        mlp=_mlp_or_experts,
        norm="zero_centered",
        activations=("silu", "swigluoai"),
        attention_tensors=_tensors,
        more_names=lambda name: [
            replacing(_EXPERTS | _PROJECTIONS if ".experts." in name else _EXPERTS)(name)
        ],
        joins=lambda name: True,
        mtp_depth=lambda _: 0,
    )
}
