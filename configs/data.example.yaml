# A hospital's data file for the tcga_brca study. It never leaves the hospital.
# Copy it, keep the parts that you need, and run: mmsub check tcga_brca --data data.yaml
# Paths are relative to this file. docs/reference/data-file.md lists every key.

labels:
  path: pathology.xlsx
  sheet: PAM50
  column: Subtype
  values: {LA: LumA, LB: LumB, Failed: null}  # your codes; null leaves the patient out

modalities:  # only those that you hold
  cnv:
    path: tumours.seg  # or a table of genes; add scale: log2 or absolute unless it holds calls
    build: hg38
  segments:
    path: tumours.seg
    build: hg38
  clinical:
    path: [patients.csv, tumours.csv]  # joined by patient
    id_column: Record no
    fields:  # only those that you record differently from the study
      age: {column: Age at surgery, unit: days}
      er_status: {column: Oestrogen receptor, values: {1: Positive, 0: Negative, 9: null}}
    not_recorded: [menopause, her2_fish]
  image:
    features: slide_features  # one .h5 for each slide

patient_ids:  # how samples and slides lead to patients; TCGA barcodes need nothing
  pattern: '^(H\d+)-'  # H0042-T1 belongs to H0042
  ignore: [H0107-T2]

subgroups: [Ethnicity]  # for reports only: never features, and never sent
follow_up: {time: Months of follow-up, event: Vital status}
