# Domain adaptation with gradient reversal: a classifier learns from labelled simulations and unlabelled measurements.
#
#   python -m evenkeel.jobs.examples.generated shifted .
#   evenkeel run shifted.yaml
ranks: 2

data:
  train:
    - {files: simulated.csv, domain: simulated}
    - {files: measured.csv, domain: measured, labelled: false}
  validation:
    share: 0.2
    sets:
      measured: {files: measured-truth.csv, domain: measured}

model:
  kind: classifier
  features:
    x: {kind: numbers, columns: "x*"}
  layers: [32, 8]
  adversary: {strength: 2, layers: [32]}

train:
  epochs: 30
  batch_size: 256
  optimizer: {kind: adam, learning_rate: 3e-3, beta_1: 0.5}
  schedule: cosine
