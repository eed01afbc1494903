"""Run each from the repository's root, as `python -m benchmarks.operations.sparse_mla`."""
