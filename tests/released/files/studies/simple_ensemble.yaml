classes:
- a
- b
modalities:
  table: {}
fusion: simple_ensemble
