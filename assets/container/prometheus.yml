# Scrapes every geowatch pod, also one that is not ready: its metrics then say that the broker is down.
scrape_configs:
  - job_name: geowatch
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=geowatch
    relabel_configs:
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
