classes:
- a
- b
modalities:
  image:
    model: patches
