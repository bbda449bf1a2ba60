classes:
- a
- b
modalities:
  table:
    model: linear
