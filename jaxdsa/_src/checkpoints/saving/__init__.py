"""The parts that saving a model and saving an adapter share."""
