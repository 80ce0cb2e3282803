# The chart replaces the words in capitals.
groups:
  - name: twinserve
    rules:
      - alert: TwinserveNoGateway
        expr: absent(twinserve:gateway_open_streams{SERIES})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway is being scraped. Either none is up, or autoscaling is blind.
      - alert: TwinserveTierMissing
        # A tier that has scaled to zero is missed only once a request wants it.
        expr: >-
          max by (namespace, job, role) (twinserve:gateway_workers{SERIES}) == 0
          and on (namespace, job) sum by (namespace, job) (twinserve:gateway_decode_demand{SERIES}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests are waiting, and there is no {{ $labels.role }} worker.
      - alert: TwinserveRefusingRequests
        expr: >-
          sum by (namespace, job, reason)
          (rate(twinserve:requests_refused_total{SERIES,reason!~"invalid|unauthenticated"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateways are refusing requests ({{ $labels.reason }}).
      - alert: TwinserveFailingOver
        # One worker's death is over within the window, and does not fire this.
        expr: >-
          sum by (namespace, job, reason)
          (rate(twinserve:failovers_total{SERIES,reason!="drain"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep moving between workers ({{ $labels.reason }}).
      - alert: TwinserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(vllm:time_to_first_token_seconds_bucket{SERIES}[5m]))) > FIRST_TOKEN_SECONDS
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits {{ $value | humanizeDuration }} for its first token.
      - alert: TwinserveSlowTokens
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(vllm:inter_token_latency_seconds_bucket{SERIES}[5m]))) > INTER_TOKEN_SECONDS
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in 20 takes {{ $value | humanizeDuration }}. Add decode workers.
      - alert: TwinservePreempting
        expr: sum by (namespace, job) (rate(vllm:num_preemptions_total{SERIES}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decode is short of pages, so prompts are computed again. Add decode workers.
      - alert: TwinserveExpertsUnbalanced
        expr: max by (namespace, job, role) (twinserve:expert_load_imbalance{SERIES}) > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The busiest {{ $labels.role }} rank has {{ $value | humanize }} times the mean expert load. Try --enable-eplb.
