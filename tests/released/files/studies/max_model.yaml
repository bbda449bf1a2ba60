classes:
- a
- b
modalities:
  table: {}
fusion: max_model
