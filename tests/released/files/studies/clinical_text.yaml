classes:
- a
- b
modalities:
  clinical:
    fields:
      er_status:
        type: categorical
        categories:
        - Positive
        - Negative
      pr_status:
        type: categorical
        categories:
        - Positive
        - Negative
      her2_status:
        type: categorical
        categories:
        - Positive
        - Negative
      grade:
        type: ordinal
        categories:
        - G1
        - G2
        - G3
      age:
        type: numerical
        unit: years
        range:
        - 15
        - 105
    model: text
