# The networks of Amer et al., at their sizes and with Adam, trained by federated averaging.
# The paper gives no epochs or batch sizes, and does not describe its image head, so those are ours.
name: paper
classes: [LumA, LumB, Basal, Her2]
label_aliases:
  LumA: [Luminal A, BRCA_LumA]
  LumB: [Luminal B, BRCA_LumB]
  Basal: [Basal-like, BRCA_Basal]
  Her2: [HER2-enriched, BRCA_Her2]
excluded_labels: [Normal, Normal-like, BRCA_Normal]

modalities:
  cnv:
    model:
      kind: snn
      hidden: [8192, 2048]
      imbalance: oversample
      # The paper has Adam's default of 0.001, at which this network overfits.
      learning_rate: 0.000005
      # Enough for pooled training. Across many sites, raise rounds and lower local_epochs.
      rounds: 1
      local_epochs: 3
      batch_size: 128
      mixed_precision: true
  image:
    encoder: inception_v3
    patches_per_patient: 50
    model:
      kind: patches
      # The paper's second way to pool. It chose majority_vote, which does worse on HIPT's features.
      train_on: pooled
      pooling: mean_features
      hidden: []
      imbalance: loss_weights
      weight_decay: 5
      rounds: 10
      local_epochs: 10
      batch_size: 128
      patience: null
  graph:
    optional: true
    tissue: bcss
    detector: hovernet
    model:
      kind: pna
      hidden: [32, 16, 8]
      dropout: 0.2
      normalisation: batch
      learning_rate: 0.0001
      local_epochs: 4
  clinical:
    model: {kind: mlp, hidden: [128, 64], max_missing: 0.75, neighbours: 5}
    # Laboratories have called up to 10% negative, and none calls under 1% positive.
    contradictions:
      - {er_status: Negative, er_percent: {above: 10}}
      - {er_status: Positive, er_percent: {above: 0, below: 1}}
      - {pr_status: Negative, pr_percent: {above: 10}}
      - {pr_status: Positive, pr_percent: {above: 0, below: 1}}
    fields:
      er_status:
        type: categorical
        headings: [ER Status By IHC, ER, ER IHC, breast_carcinoma_estrogen_receptor_status]
        categories: [Positive, Negative]
        # METABRIC misspells it so.
        aliases: &signs {Positive: [pos, "+", Positve], Negative: [neg, "-"]}
        missing: [Indeterminate, Equivocal, Performed but Not Available]
      er_percent:
        type: numerical
        headings: [ER Status IHC Percent Positive, er_level_cell_percentage_category]
        unit: "%"
        range: [0, 100]
        codes: &bands {<1%: 0, <10%: 5, 10-19%: 15, 20-29%: 25, 30-39%: 35, 40-49%: 45, 50-59%: 55,
                       60-69%: 65, 70-79%: 75, 80-89%: 85, 90-99%: 95}
        mistaken_for: &allred {Allred scores: [0, 8]}
      pr_status:
        type: categorical
        headings: [PR status by ihc, PR, PgR, breast_carcinoma_progesterone_receptor_status]
        categories: [Positive, Negative]
        aliases: *signs
        missing: [Indeterminate, Equivocal, Performed but Not Available]
      pr_percent:
        type: numerical
        headings: [PR status ihc percent positive, progesterone_receptor_level_cell_percent_category]
        unit: "%"
        range: [0, 100]
        codes: *bands
        mistaken_for: *allred
      her2_status:
        type: categorical
        headings: [IHC-HER2, HER2 Status By IHC, HER2,
                   lab_proc_her2_neu_immunohistochemistry_receptor_status]
        categories: [Positive, Equivocal, Negative]
        aliases: *signs
        missing: [Indeterminate]
      her2_score:
        type: ordinal
        headings: [HER2 ihc score, her2_immunohistochemistry_level_result]
        categories: ["0", 1+, 2+, 3+]
        aliases: {1+: ["1"], 2+: ["2"], 3+: ["3"]}
      her2_fish:
        type: categorical
        headings: [HER2 fish status, lab_procedure_her2_neu_in_situ_hybrid_outcome_type]
        categories: [Positive, Negative]
        aliases: {Positive: [pos, "+", Amplified], Negative: [neg, "-", Not amplified]}
        missing: [Indeterminate, Equivocal]
      histology:
        type: categorical
        headings: [Neoplasm Histologic Type Name, HISTOLOGICAL_DIAGNOSIS, Histological type]
        categories: [Ductal, Lobular, Mixed, Mucinous, Other]
        aliases:
          Ductal: [Infiltrating Ductal Carcinoma, Invasive Ductal Carcinoma, IDC, NST, Ductal/NST,
                   Infiltrating duct carcinoma, Invasive duct carcinoma, Ductal carcinoma,
                   Breast Invasive Ductal Carcinoma, Invasive carcinoma of no special type,
                   Invasive breast carcinoma of no special type, No special type, 8500/3]
          Lobular: [Infiltrating Lobular Carcinoma, Invasive Lobular Carcinoma, ILC,
                    Lobular carcinoma, Breast Invasive Lobular Carcinoma, 8520/3]
          Mixed: [Mixed Histology (please specify), Infiltrating duct and lobular carcinoma,
                  Infiltrating duct mixed with other types of carcinoma,
                  Infiltrating lobular mixed with other types of carcinoma,
                  Breast Mixed Ductal and Lobular Carcinoma, 8522/3, 8523/3, 8524/3]
          Mucinous: [Mucinous Carcinoma, Mucinous adenocarcinoma, Invasive mucinous carcinoma,
                     8480/3]
          Other: ["Other, specify", Metaplastic Carcinoma, Medullary Carcinoma,
                  Infiltrating Carcinoma NOS, Metaplastic, Medullary, Tubular, Tubular carcinoma,
                  Tubular adenocarcinoma, Tubular/cribriform, Cribriform carcinoma,
                  Papillary carcinoma, Invasive micropapillary carcinoma, Apocrine adenocarcinoma,
                  Adenoid cystic carcinoma]
        suffixes: [", NOS", NOS, (NOS), ", NST", (NST)]
      age:
        type: numerical
        headings: [Diagnosis Age, Age at diagnosis, age_at_initial_pathologic_diagnosis]
        unit: years
        range: [15, 105]
      menopause:
        type: categorical
        headings: [Menopause Status, Menopausal status, INFERRED_MENOPAUSAL_STATE]
        categories: [Pre, Peri, Post]
        aliases:
          Pre:
            - Premenopausal
            - Pre (<6 months since LMP AND no prior bilateral ovariectomy AND not on estrogen replacement)
          Peri: [Perimenopausal, Peri (6-12 months since last menstrual period)]
          Post:
            - Postmenopausal
            - Post (prior bilateral ovariectomy OR >12 mo since LMP with no prior hysterectomy)
        missing: [Indeterminate, Indeterminate (neither Pre or Postmenopausal)]
      t_stage:
        type: ordinal
        headings: [American Joint Committee on Cancer Tumor Stage Code, AJCC_TUMOR_PATHOLOGIC_PT,
                   PATH_T_STAGE, ajcc_pathologic_t, pathologic_T, pT]
        categories: [T1, T2, T3, T4]
        aliases: {T1: [T1mi, T1a, T1b, T1c], T2: [T2a, T2b], T3: [T3a], T4: [T4a, T4b, T4c, T4d]}
        missing: [TX]
        # Not yp: a stage after treatment is another measure.
        prefixes: [p, c]
        suffixes: [(m)]
      n_stage:
        type: ordinal
        headings: [Neoplasm Disease Lymph Node Stage American Joint Committee on Cancer Code,
                   AJCC_NODES_PATHOLOGIC_PN, PATH_N_STAGE, ajcc_pathologic_n, pathologic_N, pN]
        categories: [N0, N1, N2, N3]
        aliases:
          N0: [N0 (i-), N0 (i+), N0 (mol-), N0 (mol+)]
          N1: [N1mi, N1a, N1b, N1c]
          N2: [N2a, N2b]
          N3: [N3a, N3b, N3c]
        missing: [NX]
        prefixes: [p, c]
        suffixes: [(sn), (f), sn]
      fraction_genome_altered:
        type: numerical
        range: [0, 1]

fusion:
  kind: weighted_logits
  bias: true
