"""The families of kernels, in order of preference. The last one runs on the most GPUs."""

from jaxdsa._src.kernels import portable, sm90

FAMILIES = (sm90.HOPPER, portable.PORTABLE)
TRIED_ON = r"\b(H100|H200)\b"  # A pattern for the names of the GPUs that the tests have run on.
