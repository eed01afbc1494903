"""The sample that ends a run."""

import itertools

import numpy as np

from jaxdsa._src.checkpoints.runs.blueprint import Arrays
from jaxdsa._src.generation.api import generate
from jaxdsa._src.generation.defaults import context_of
from jaxdsa._src.training.costs import memory
from jaxdsa._src.training.plan import TrainingPlan

_TEXT_PROMPT, _LONGEST_PROMPT = 32, 1024  # In tokens.
_SHOWN_PROMPT = 120  # In characters.


def sample(plan: TrainingPlan, arrays: Arrays) -> str:
    """Greedy, after the prompt of a held-out document, or after the first words of a text."""
    if 2.5 * memory.held_bytes(plan.blueprint.shapes) > memory.capacity(plan.mesh):
        return "sample: none, since a second copy of the weights may not fit"
    tokenizer, dataset, _ = plan.inputs
    document = next(itertools.chain(dataset.documents("held_out"), dataset.documents("training")))
    first_target = int(np.argmax(document.trained))
    prompt = document.tokens[: first_target if first_target > 1 else _TEXT_PROMPT]
    prompt = prompt[-_LONGEST_PROMPT:]

    model, count = plan.blueprint.model(arrays, "frozen"), plan.config.sample_tokens
    if (context := context_of(model)) is not None:
        count = max(min(count, context - len(prompt)), 1)
    stops = [x for x in (*tokenizer.stop_tokens, *dataset.turn_ends) if x < model.config.vocab_size]
    (written,) = generate(model, [prompt], max_new_tokens=count, temperature=0, stop_tokens=stops)
    asked = tokenizer.decode([token for token in prompt.tolist() if token not in stops])
    answer = tokenizer.decode([token for token in written.tokens.tolist() if token not in stops])
    return f"sample: {asked[-_SHOWN_PROMPT:]!r} -> {answer!r}"
