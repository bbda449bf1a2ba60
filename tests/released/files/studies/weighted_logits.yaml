classes:
- a
- b
modalities:
  table: {}
fusion: weighted_logits
