labels:
  path: north.csv
  column: subtype
modalities:
  clinical:
    path: clinical.csv
  assay:
    path: assay.csv
