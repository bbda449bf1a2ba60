classes:
- a
- b
modalities:
  cnv:
    model: snn
