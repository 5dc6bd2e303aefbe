# One exporter on each GPU node. It outlives the jobs, and so sees how each one ended. Jobs mount
# the same hostPath and set MEMWATCH=1 and MEMWATCH_DIR=/run/memwatch.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memwatch
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memwatch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: memwatch
        memwatch: enabled
    spec:
      hostPID: true # to match the driver's PIDs with jobs; only driver bytes need it
      runtimeClassName: nvidia # brings NVML without taking a GPU
      automountServiceAccountToken: false
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      initContainers:
        - name: open-folder
          image: your-registry/memwatch-exporter:0.1.0
          command: [chmod, "1777", /run/memwatch]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: records
              mountPath: /run/memwatch
      containers:
        - name: exporter
          image: your-registry/memwatch-exporter:0.1.0 # from deploy/docker/exporter.Dockerfile
          args: [--dir, /run/memwatch]
          env:
            - name: NODE_NAME # the GPUs' hostname label
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Shows other pods' MIG instances. Without MIG, remove this and SYS_ADMIN together.
            - name: NVIDIA_MIG_MONITOR_DEVICES
              value: all
          ports:
            - name: memwatch
              containerPort: 14391
          readinessProbe:
            tcpSocket:
              port: memwatch
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # NVIDIA's runtime refuses NVIDIA_MIG_MONITOR_DEVICES unless this is in the bounding
              # set. The exporter is not root, so it does not get the capability itself.
              add: [SYS_ADMIN]
          volumeMounts:
            - name: records
              mountPath: /run/memwatch
              readOnly: true
      volumes:
        - name: records
          hostPath:
            path: /run/memwatch
            type: DirectoryOrCreate
