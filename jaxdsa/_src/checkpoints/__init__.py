"""Hugging Face checkpoints, to and from the layers."""
