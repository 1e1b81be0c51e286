checkpoint:
  every_steps: 5
  probation_steps: 100
  keep: 1
  incremental: true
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
ranks: 2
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
  kind: dssm
  user:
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
    liked:
      kind: ids
      min_count: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      history:
        of: item
        by: user
        time: time
        rows: positive
      max_length: 3
      pooling: mean
      encoder: mean
      normalize: standard
      mask: false
  item:
    item:
      kind: id
      min_count: 1
      evict_after_runs: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: standard
      mask: false
    site:
      kind: id
      hash_buckets: 300
      min_count: 1
      unknown_rate: 0.0
      tokens: words
      lowercase: true
      max_length: 100
      pooling: mean
      encoder: mean
      normalize: standard
      mask: false
  embedding_dim: 2
  layers:
  - 3
  similarity: cosine
  biases: true
  dropout: 0.0
  layer_norm: false
  loss: logistic
  margin: 0.4
  negative_weight: 100.0
  log_q: true
  top_k:
  - 2
  exclude_seen: false
  store_catalogue: true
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
  embedding_optimizer:
    kind: rowwise_adagrad
    learning_rate: 0.1
    weight_decay: 0.0
    beta_1: 0.9
    beta_2: 0.999
    epsilon: 1.0e-07
    initial_accumulator: 0.0001
  tables: sharded
  schedule:
    kind: constant
    warmup_steps: 0
    factor: 0.5
    patience: 2
    min_learning_rate: 0.0
  best_by: auc
  init_from: {{FOLDER}}/accepted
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
