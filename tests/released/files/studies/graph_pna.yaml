classes:
- a
- b
modalities:
  graph:
    model: pna
