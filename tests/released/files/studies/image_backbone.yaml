classes:
- a
- b
modalities:
  image:
    model: backbone
