modalities:
  clinical:
    path: clinical.csv
  assay:
    path: assay.csv
  cnv:
    path: cnv.txt.gz
