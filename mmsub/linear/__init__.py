"""The default recipe: penalised multinomial models on compact features, from sums."""
