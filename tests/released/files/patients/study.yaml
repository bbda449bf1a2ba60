classes:
- LumA
- LumB
- Basal
- Her2
modalities:
  image:
    encoder: colour_texture
    patch_microns: 64
    patches_per_patient: 6
    model: linear
  graph:
    detector: watershed
    patch_microns: 64
    cluster_radius_microns: 150
    distance_decay_per_micron: 0.02
    edge_limit_microns: 300
    model: linear
  encoded:
    kind: image
    encoder: local/tiny
    patch_microns: 128
    patches_per_patient: 3
    model: linear
device: cpu
