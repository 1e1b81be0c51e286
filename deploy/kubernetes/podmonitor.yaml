# For the Prometheus operator, which does not read the pods' prometheus.io annotations.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: evenkeel
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: evenkeel
      app.kubernetes.io/component: launcher
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: evenkeel}
        # A resumed run has a new pod. It must keep its series, or the alerts about the old pod would go on firing.
        # A pod without the annotation is identified by the name of its MPIJob.
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_training_kubeflow_org_job_name]
          separator: /
          targetLabel: instance
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_annotation_evenkeel_run]
          separator: /
          regex: ([^/]+/.+)
          targetLabel: instance
        - {action: labeldrop, regex: pod}
