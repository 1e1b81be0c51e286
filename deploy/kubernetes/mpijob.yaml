apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: clicks
spec:
  slotsPerWorker: 2
  mpiImplementation: OpenMPI
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 3
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          labels:
            app.kubernetes.io/name: evenkeel
            app.kubernetes.io/component: launcher
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '9464'
            prometheus.io/path: /metrics
            evenkeel/job: |
              {
               "name": "clicks",
               "ranks": 8,
               "data": {
                "train": "clicks/*.csv",
                "label": "clicked"
               },
               "model": {
                "kind": "dssm",
                "user": {
                 "user": "id"
                },
                "item": {
                 "item": "id",
                 "category": "id"
                }
               },
               "train": {
                "epochs": 10,
                "batch_size": 8192
               },
               "cluster": {
                "min_ranks": 4,
                "kubernetes": {
                 "image": "registry.example.com/evenkeel:0.2.0",
                 "volume_claim": "training",
                 "ranks_per_pod": 2,
                 "cpu": 16,
                 "memory": "64Gi"
                }
               }
              }
        spec:
          terminationGracePeriodSeconds: 120
          containers:
          - name: launcher
            image: registry.example.com/evenkeel:0.2.0
            workingDir: /data
            args:
            - evenkeel
            - run
            - /data/.clicks.yaml
            - --run-dir
            - runs/clicks
            - -n
            - '8'
            - --hostfile
            - /etc/mpi/hostfile
            - --set
            - metrics.host=0.0.0.0
            - --set
            - metrics.port=9464
            env:
            - name: EVENKEEL_CACHE
              value: /data/.evenkeel-cache
            ports:
            - name: metrics
              containerPort: 9464
            volumeMounts:
            - name: data
              mountPath: /data
            - name: job
              mountPath: /data/.clicks.yaml
              subPath: job.yaml
          volumes:
          - name: data
            persistentVolumeClaim:
              claimName: training
          - name: job
            downwardAPI:
              items:
              - path: job.yaml
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/job']
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template:
        metadata:
          labels:
            app.kubernetes.io/name: evenkeel
            app.kubernetes.io/component: worker
        spec:
          terminationGracePeriodSeconds: 120
          containers:
          - name: worker
            image: registry.example.com/evenkeel:0.2.0
            workingDir: /data
            args:
            - /usr/sbin/sshd
            - -De
            readinessProbe:
              tcpSocket:
                port: 22
            lifecycle:
              preStop:
                exec:
                  command:
                  - sh
                  - -c
                  - while pgrep -x prted; do sleep 1; done
            resources:
              limits:
                cpu: '16'
                memory: 64Gi
            volumeMounts:
            - name: data
              mountPath: /data
          volumes:
          - name: data
            persistentVolumeClaim:
              claimName: training
