apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: clicks
spec:
  slotsPerWorker: 2
  mpiImplementation: OpenMPI
  launcherCreationPolicy: WaitForWorkersReady
  sshAuthMountPath: /home/evenkeel/.ssh
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 3
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        metadata:
          labels:
            app.kubernetes.io/name: evenkeel
            app.kubernetes.io/component: launcher
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '9464'
            prometheus.io/path: /metrics
            evenkeel/run: training:runs/clicks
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
                 "image": "registry.example.com/evenkeel:0.3.0",
                 "volume_claim": "training",
                 "ranks_per_pod": 2,
                 "cpu": 16,
                 "memory": "64Gi",
                 "pod_patch": {
                  "spec": {
                   "imagePullSecrets": [
                    {
                     "name": "registry"
                    }
                   ]
                  }
                 }
                }
               }
              }
            evenkeel/passwd: |
              root:*:0:0::/root:/bin/sh
              sshd:*:65533:65534::/run/sshd:/usr/sbin/nologin
              evenkeel:*:1000:1000::/home/evenkeel:/bin/sh
            evenkeel/ssh-config: |
              Port 2222
              StrictHostKeyChecking no
              UserKnownHostsFile /dev/null
              BatchMode yes
              ConnectionAttempts 10
              LogLevel ERROR
        spec:
          terminationGracePeriodSeconds: 120
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: launcher
            image: registry.example.com/evenkeel:0.3.0
            workingDir: /data
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            args:
            - sh
            - -c
            - |
              record=$$1 run=$$2; shift 2
              if [ -r "$$record" ] && read -r job status < "$$record" && [ "$$job" = "$${JOB_UID:-unknown}" ]; then
                echo "This job has ended with status $$status, and is not run again. The log is in its earlier pod."
                exit "$$status"
              fi
              launcher= evicted=
              trap 'evicted=yes; [ -n "$$launcher" ] || exit 143; kill -TERM "$$launcher"' TERM
              # The pod that this one replaces may still be saving.
              deadline=$$(($$(date +%s) + 150))
              while [ "$$(date +%s)" -lt $$deadline ] && evenkeel status --json "$$run" 2>/dev/null |
                grep -q '^ "state": "running"'; do sleep 1; done
              "$$@" &
              launcher=$$!
              while kill -0 $$launcher 2>/dev/null; do wait $$launcher; done
              wait $$launcher
              status=$$?
              case $$status:$$evicted in
                2:*|3:*|5:*|75:) echo "$$JOB_UID $$status" > "$$record";;
              esac
              exit $$status
            - launcher
            - /data/.clicks.ended
            - runs/clicks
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
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: HOME
              value: /home/evenkeel
            ports:
            - name: metrics
              containerPort: 9464
            resources:
              requests:
                cpu: '1'
                memory: 2Gi
              limits:
                cpu: '16'
                memory: 64Gi
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - name: data
              mountPath: /data
            - name: job
              mountPath: /data/.clicks.yaml
              subPath: job
            - name: home
              mountPath: /home/evenkeel
            - name: passwd
              mountPath: /etc/passwd
              subPath: passwd
            - name: ssh-config
              mountPath: /etc/ssh/ssh_config
              subPath: ssh-config
          volumes:
          - name: data
            persistentVolumeClaim:
              claimName: training
          - name: job
            downwardAPI:
              items:
              - path: job
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/job']
          - name: home
            emptyDir: {}
          - name: passwd
            downwardAPI:
              items:
              - path: passwd
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/passwd']
          - name: ssh-config
            downwardAPI:
              items:
              - path: ssh-config
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/ssh-config']
          imagePullSecrets:
          - name: registry
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template:
        metadata:
          labels:
            app.kubernetes.io/name: evenkeel
            app.kubernetes.io/component: worker
          annotations:
            evenkeel/passwd: |
              root:*:0:0::/root:/bin/sh
              sshd:*:65533:65534::/run/sshd:/usr/sbin/nologin
              evenkeel:*:1000:1000::/home/evenkeel:/bin/sh
            evenkeel/ssh-config: |
              Port 2222
              StrictHostKeyChecking no
              UserKnownHostsFile /dev/null
              BatchMode yes
              ConnectionAttempts 10
              LogLevel ERROR
            evenkeel/sshd-config: |
              Port 2222
              HostKey /home/evenkeel/.ssh/id_rsa
              AuthorizedKeysFile /home/evenkeel/.ssh/authorized_keys
              AuthenticationMethods publickey
              StrictModes no
              PidFile none
        spec:
          terminationGracePeriodSeconds: 120
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: worker
            image: registry.example.com/evenkeel:0.3.0
            workingDir: /data
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            args:
            - /usr/sbin/sshd
            - -De
            env:
            - name: HOME
              value: /home/evenkeel
            readinessProbe:
              tcpSocket:
                port: 2222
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
            - name: shm
              mountPath: /dev/shm
            - name: home
              mountPath: /home/evenkeel
            - name: passwd
              mountPath: /etc/passwd
              subPath: passwd
            - name: ssh-config
              mountPath: /etc/ssh/ssh_config
              subPath: ssh-config
            - name: sshd-config
              mountPath: /etc/ssh/sshd_config
              subPath: sshd-config
          volumes:
          - name: data
            persistentVolumeClaim:
              claimName: training
          - name: shm
            emptyDir:
              medium: Memory
          - name: home
            emptyDir: {}
          - name: passwd
            downwardAPI:
              items:
              - path: passwd
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/passwd']
          - name: ssh-config
            downwardAPI:
              items:
              - path: ssh-config
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/ssh-config']
          - name: sshd-config
            downwardAPI:
              items:
              - path: sshd-config
                fieldRef:
                  fieldPath: metadata.annotations['evenkeel/sshd-config']
          imagePullSecrets:
          - name: registry
