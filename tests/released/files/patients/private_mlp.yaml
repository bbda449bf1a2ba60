modalities:
  assay:
    path: assay.csv
