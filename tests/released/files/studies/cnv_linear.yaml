classes:
- a
- b
modalities:
  cnv:
    model: linear
