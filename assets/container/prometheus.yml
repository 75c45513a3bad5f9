# Finds the pods through the Service in kubernetes.yaml. Replace `default` with its namespace.
scrape_configs:
  - job_name: geowatch
    scrape_interval: 15s
    dns_sd_configs:
      - names: [_http._tcp.geowatch.default.svc.cluster.local]
