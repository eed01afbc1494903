"""Single tensors: their bytes in a file, their quantised formats, and rounding."""
