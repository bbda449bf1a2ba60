labels:
  path: labels.csv
  column: subtype
  site_column: hospital
modalities:
  clinical:
    path: clinical.csv
  assay:
    path: assay.csv
