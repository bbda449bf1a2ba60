name: study
classes:
- LumA
- LumB
- Basal
- Her2
label_aliases: {}
excluded_labels: []
modalities:
  clinical:
    kind: clinical
    optional: false
    budget_weight: 1.0
    model:
      kind: linear
      penalties:
      - 0.03
      - 0.1
      - 0.3
      - 1.0
      - 3.0
      - 10.0
      max_rounds: 200
      private_steps: 25
    fields:
      er_status:
        type: categorical
        headings: []
        range: null
        unit: null
        codes: {}
        categories:
        - Positive
        - Negative
        aliases: {}
        scores: []
        missing: []
      pr_status:
        type: categorical
        headings: []
        range: null
        unit: null
        codes: {}
        categories:
        - Positive
        - Negative
        aliases: {}
        scores: []
        missing: []
      her2_status:
        type: categorical
        headings: []
        range: null
        unit: null
        codes: {}
        categories:
        - Positive
        - Negative
        aliases: {}
        scores: []
        missing: []
      grade:
        type: ordinal
        headings: []
        range: null
        unit: null
        codes: {}
        categories:
        - G1
        - G2
        - G3
        aliases: {}
        scores: []
        missing: []
      age:
        type: numerical
        headings: []
        range:
        - 15.0
        - 105.0
        unit: years
        codes: {}
        categories: []
        aliases: {}
        scores: []
        missing: []
  assay:
    kind: table
    optional: false
    budget_weight: 1.0
    model:
      kind: linear
      penalties:
      - 0.03
      - 0.1
      - 0.3
      - 1.0
      - 3.0
      - 10.0
      max_rounds: 200
      private_steps: 25
    columns: []
    range:
    - -6.0
    - 6.0
fusion:
  kind: weighted_logits
  bias: true
  contrasts: []
  penalty: 2.0
  shrink: 10.0
privacy:
  epsilon: 8.0
  delta: 1.0e-05
  masks: true
  colluding_sites: 1
  min_patients: 10
coverage: 0.9
inner_folds: 5
seed: 0
device: cpu
