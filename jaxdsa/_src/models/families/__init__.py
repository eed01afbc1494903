"""The families, by `model_type`."""

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.models.checked_fields import CheckedFields
from jaxdsa._src.models.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    glm5_next,
    hy_v4,
    kimi_linear,
    llama,
    minimax_m3,
    qwen3,
    qwen3_next,
    qwen4,
)
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import Fields

_FAMILIES = {
    **llama.FAMILIES,
    **qwen3.FAMILIES,
    **qwen3_next.FAMILIES,
    **kimi_linear.FAMILIES,
    **deepseek_v3.FAMILIES,
    **deepseek_v32.FAMILIES,
    **deepseek_v4.FAMILIES,
    **glm5_next.FAMILIES,
    **hy_v4.FAMILIES,
    **qwen4.FAMILIES,
    **minimax_m3.FAMILIES,
}


def family_and_fields(whole: Fields) -> tuple[Family, Fields]:
    """From all of `config.json`. A model that also reads images nests its language model's."""
    fields = whole = CheckedFields(whole)
    if nested := whole.get("text_config"):
        fields = {"model_type": f"{whole.get('model_type')}_text"} | nested
        if "tie_word_embeddings" in whole:
            fields["tie_word_embeddings"] = whole.get("tie_word_embeddings")
    check_choice("model_type", fields.get("model_type"), _FAMILIES)
    return _FAMILIES[fields["model_type"]], fields
