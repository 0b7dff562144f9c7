"""The parts of a loss that live in a trainer, or that a trainer adds to a model."""
