"""Saved runs: their settings, their formats, and the models that they hold."""
