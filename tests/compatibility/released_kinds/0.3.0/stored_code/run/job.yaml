checkpoint:
  every_steps: 10
  probation_steps: 100
  keep: 1
  incremental: false
recovery:
  mode: auto
  max_rollbacks: 8
  max_retries: 10
  refill_steps: 100
  max_quarantined_share: 0.01
  max_skipped_share: 0.05
  max_excluded_share: 0.2
  spot_check_steps: 256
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
    statistics_spike: recover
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
    legacy_types: false
    weight: 1.0
    labelled: true
  join: []
  validation:
    sets:
      validation:
      - files:
        - {{FOLDER}}/held_out.csv
        quotes: true
        legacy_types: false
        weight: 1.0
        labelled: true
  label:
    column: clicked
  slices: []
  downsample:
    negatives: 1.0
    positives: 1.0
  balance: false
  order: shuffled
  cache: {{FOLDER}}/cache
model:
  kind: custom
  file: {{FOLDER}}/model.py
  features:
    user:
      kind: id
      min_count: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: standard
      mask: false
    item:
      kind: id
      dim: 2
      min_count: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: standard
      mask: false
    price:
      kind: number
      min_count: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: none
      mask: false
  output: logit
train:
  max_steps: 10
  batch_size: 16
  optimizer:
    kind: adam
    learning_rate: 0.02
    weight_decay: 0.0
    beta_1: 0.9
    beta_2: 0.999
    epsilon: 0.001
    initial_accumulator: 0.0001
    embedding_l2: 0.0
    embedding_l2_per_id: 0.0
  tables: auto
  schedule:
    kind: constant
    warmup_steps: 0
    factor: 0.5
    patience: 2
    min_learning_rate: 0.0
  best_by: auc
  allow_changed_model: false
accept:
  data: false
  waive: []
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
    pod_patch: {}
    launcher_patch: {}
    worker_patch: {}
