"""What an experiment can change in a running script, as one frozen type for each change."""

# The codec finds a type by its name, so each must have been defined.
from nanhunt.model.interventions import data, ops, updates, weights

__all__ = ["data", "ops", "updates", "weights"]
