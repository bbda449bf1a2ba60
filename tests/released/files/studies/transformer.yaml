classes:
- a
- b
modalities:
  table: {}
fusion: transformer
