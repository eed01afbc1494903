"""The families of kernels, in order of preference. The last one runs on the most GPUs."""

from jaxdsa._src.kernels import portable, sm90

FAMILIES = (sm90.HOPPER, portable.PORTABLE)
