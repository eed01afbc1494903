"""The GPU generations that have kernels."""

from jaxdsa._src.kernels import sm90

GENERATIONS = (sm90.HOPPER,)
