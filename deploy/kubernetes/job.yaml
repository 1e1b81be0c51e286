# evenkeel submit deploy/kubernetes/job.yaml --to kubernetes
# Relative paths start at the top of the claim.
name: clicks
ranks: 8

data:
  train: clicks/*.csv
  label: clicked

model:
  kind: dssm
  user: {user: id}
  item: {item: id, category: id}

train: {epochs: 10, batch_size: 8192}

cluster:
  min_ranks: 4
  kubernetes:
    image: registry.example.com/evenkeel:0.3.0
    volume_claim: training
    ranks_per_pod: 2
    cpu: 16
    memory: 64Gi
    pod_patch:
      spec:
        imagePullSecrets: [{name: registry}]
