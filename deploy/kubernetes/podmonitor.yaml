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
