classes:
- a
- b
modalities:
  table: {}
fusion: meta_learner
