"""What models and fusions share: their base classes, the counts, and feature statistics."""
