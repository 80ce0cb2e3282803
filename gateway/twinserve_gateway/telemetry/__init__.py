"""What the gateway knows of its requests, for metrics, logs, traces and the status page."""
