classes:
- a
- b
modalities:
  image:
    model: attention
