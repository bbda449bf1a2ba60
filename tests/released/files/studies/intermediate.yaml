classes:
- a
- b
modalities:
  table: {}
fusion: intermediate
