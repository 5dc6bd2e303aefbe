# Scrapes this namespace's labelled pods, be they jobs or the DaemonSet's.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: memwatch
  labels:
    # kube-prometheus-stack takes only what is labelled with its Helm release's name. If yours has
    # another, change it here and in alerts.yaml.
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      memwatch: enabled
  podMetricsEndpoints:
    - port: memwatch
      interval: 15s
    # Pods from bundle-patch.yaml, which name their port in an annotation.
    - interval: 15s
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_annotation_memwatch_port]
          regex: .+
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_memwatch_port]
          regex: (.+);(.+)
          replacement: $1:$2
          targetLabel: __address__
        # Each container is found as a target. Without this label they are equal, and scraped once.
        - action: labeldrop
          regex: container
