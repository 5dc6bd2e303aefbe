# Watches a workload whose image does not have memwatch. Put its container's name in place of
# `train`. As the rest of a pod stays as it is, this patches a Job, Deployment or StatefulSet:
#   kubectl patch --local -f job.yaml --patch-file bundle-patch.yaml -o yaml | kubectl apply -f -
spec:
  template:
    metadata:
      labels:
        memwatch: enabled
    spec:
      initContainers:
        - name: memwatch
          image: your-registry/memwatch-exporter:0.1.0 # built after `make wheel`
          command: [cp, -R, /opt/memwatch/., /memwatch]
          env:
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: memwatch
              mountPath: /memwatch
      containers:
        - name: train
          env:
            # This replaces a PYTHONPATH that the pod or its image sets. Add that after a colon.
            - name: PYTHONPATH
              value: /memwatch/hook
            - name: MEMWATCH_LISTEN
              value: 0.0.0.0:14391
          ports:
            - name: memwatch
              containerPort: 14391
          volumeMounts:
            - name: memwatch
              mountPath: /memwatch
              readOnly: true
      volumes:
        - name: memwatch
          emptyDir: {}
