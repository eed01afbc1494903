"""A Protocol for each operation. Its XLA module and its kernel modules are checked against it.

Their functions work on one rank's arrays, and hold neither collectives nor gradient rules. A
backend's `declines` gives the reason why it cannot take a type or a size, or None if it can.
"""
