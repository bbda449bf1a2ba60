"""A trained model: its folder, a run's state, and prediction."""
