"""A user's own Keras model: its variables, its dataset, and what `compile` was given."""
