modalities:
  cnv:
    path: cnv.txt.gz
