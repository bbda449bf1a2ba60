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
      kind: mlp
      rounds: 3
      patience: null
      local_epochs: 1
      local_steps: null
      batch_size: 32
      optimiser: adam
      learning_rate: 0.02
      weight_decay: 0.0
      proximal: 0.0
      server_optimiser: average
      server_learning_rate: 0.003
      imbalance: none
      mixed_precision: null
      private_steps: 60
      private_rate: 0.5
      private_learning_rate: 0.01
      clip: 1.0
      candidates: {}
      hidden:
      - 6
      - 5
      dropout: 0.2
      inputs: auto
      max_missing: 0.75
      neighbours: 5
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
  epsilon: null
  delta: 1.0e-05
  masks: true
  colluding_sites: 1
  min_patients: 10
coverage: 0.9
inner_folds: 5
seed: 7
device: cpu
