"""What a function saves for its backward pass."""

import collections
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
from matplotlib import ticker

from jaxdsa._src.plots import canvas
from jaxdsa._src.plots.canvas import Axes

_MOST_BARS = 10
_in_bytes = ticker.EngFormatter("B", places=1)


def residuals(function: Callable[..., Any], *arguments: Any, ax: Axes | None = None) -> Axes:
    """The arrays that `jax.vjp(function, *arguments)` keeps, largest first.

    They are grouped by shape, and by any `jax.named_scope` and `checkpoint_name` that made them.

    Nothing is computed, so the arguments may be `jax.ShapeDtypeStruct`s of any size. XLA may later
    recompute or share some of these arrays within one `jit`, but not across a `scan`'s steps.

    Args:
      function: Takes pytrees of arrays, such as a layer and its input.
      arguments: For `function`.
      ax: Where to draw.
    """
    jaxpr = jax.make_jaxpr(lambda *arguments: jax.vjp(function, *arguments)[1])(*arguments).jaxpr
    given = {*jaxpr.invars, *jaxpr.constvars}
    kept: list[Any] = [x for x in jaxpr.outvars if isinstance(x, jax.extend.core.Var)]
    sizes = collections.defaultdict(list)
    for array in dict.fromkeys(kept):
        name = "arguments and constants" if array in given else _describe(jaxpr, array)
        sizes[name].append(array.aval.size * array.aval.dtype.itemsize)
    held_anyway = sum(sizes.pop("arguments and constants", []))
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    bars = {name.format(len(each)): sum(each) for name, each in ranked[:_MOST_BARS]}
    if rest := [size for _, each in ranked[_MOST_BARS:] for size in each]:
        bars[f"{len(rest)} others"] = sum(rest)

    ax = canvas.axes_or_new(ax, 8, 1.6 + 0.3 * len(bars))
    for labelled, colour in (bars, "tab:blue"), ({"arguments that it keeps": held_anyway}, "0.7"):
        drawn = ax.barh(list(labelled), list(labelled.values()), color=colour)
        ax.bar_label(drawn, fmt=_in_bytes.format_data, padding=3)
    ax.set_title(f"Saved for the backward pass: {_in_bytes(sum(bars.values()))} of new arrays")
    ax.set_ylim(len(bars) + 0.6, -0.6)
    ax.set_xlim(0, 1.25 * max(1, held_anyway, *bars.values()))
    ax.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    return ax


def _describe(jaxpr: Any, array: Any) -> str:
    """With a place for how many there are."""
    shape, names = f"{{}} of {array.aval.dtype} {list(array.aval.shape)}", []
    while step := next((x for x in jaxpr.eqns if any(y is array for y in x.outvars)), None):
        names += re.findall(r"\w+\b(?!\()", str(step.source_info.name_stack))
        if step.primitive.name == "name":
            names += re.findall(r"\w+", step.params["name"].removeprefix("jaxdsa_"))
        if step.primitive.name != "jit":
            break
        jaxpr = step.params["jaxpr"].jaxpr
        array = jaxpr.outvars[step.outvars.index(array)]
    return f"{' '.join(dict.fromkeys(names))}: {shape}".removeprefix(": ")
