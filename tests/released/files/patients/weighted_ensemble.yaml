modalities:
  clinical:
    path: clinical.csv
  assay:
    path: assay.csv
