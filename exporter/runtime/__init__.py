"""What every service needs: the daemon's life cycle, logs, the metrics page and systemd."""
