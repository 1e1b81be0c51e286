checkpoint:
  every_steps: 10
  probation_steps: 100
  keep: 1
recovery:
  mode: auto
  max_rollbacks: 8
  max_retries: 10
  refill_steps: 100
  max_quarantined_share: 0.01
  max_skipped_share: 0.05
  hang_seconds: 300.0
  phase_seconds:
    connecting: 120.0
    preparing: 14400.0
    starting: 1800.0
    evaluating: 3600.0
    saving: 3600.0
    recovering: 3600.0
  max_restarts: 5
  detectors:
    loss_spike: recover
    gradient_spike: recover
    high_loss: recover
    overconfidence: recover
    collapse: recover
    drift: recover
metrics:
  host: '127.0.0.1'
  port: 0
  labels: {}
  last_scrape_seconds: 20.0
  push_seconds: 15.0
  tensorboard: false
format: 1
name: released
ranks: 1
engine: mpi
seed: 0
data:
  train:
  - files:
    - {{FOLDER}}/log.csv
    quotes: true
    weight: 1.0
    labelled: true
  join: []
  validation:
    sets:
      validation:
      - files:
        - {{FOLDER}}/held_out.csv
        quotes: true
        weight: 1.0
        labelled: true
  label:
    column: clicked
  downsample:
    negatives: 1.0
    positives: 1.0
  balance: false
  order: shuffled
  cache: {{FOLDER}}/cache
model:
  kind: classifier
  features:
    x:
      kind: numbers
      columns:
      - price
      - time
      min_count: 1
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: standard
  embedding_dim: 32
  layers:
  - 3
  dropout: 0.0
  layer_norm: false
  adversary:
    column: site
    strength: 1.0
    schedule: sigmoid
    layers:
    - 2
train:
  max_steps: 10
  batch_size: 16
  optimizer:
    kind: sgd
    learning_rate: 0.3
    weight_decay: 0.0
    embedding_l2: 0.0
    beta_1: 0.9
    beta_2: 0.999
    epsilon: 1.0e-07
    initial_accumulator: 0.0001
  schedule:
    kind: constant
    warmup_steps: 0
    factor: 0.5
    patience: 2
    min_learning_rate: 0.0
  best_by: auc
accept:
  at_least: {}
  at_most: {}
  max_drop: {}
cluster:
  hosts: []
  min_ranks: 1
  max_host_faults: 3
  mpirun_args: []
  forward: []
  slurm:
    save_seconds: 120
    options: {}
    setup: []
  kubernetes:
    mount_path: /data
    ranks_per_pod: 1
