# Prometheus rules. The chart narrows the job selector to its own release.
groups:
  - name: remuda
    rules:
      - alert: RemudaNoLeader
        expr: absent(remuda_leader{job="remuda"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so nothing is scheduled. Check the controllers and their database.
      - alert: RemudaNoNodes
        expr: remuda_queued_steps{job="remuda"} > 0 and remuda_slots{job="remuda"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Steps are queued and no node is ready. `remuda nodes` says why.
      - alert: RemudaQueueStalled
        expr: remuda_queued_steps{job="remuda"} > 0 and remuda_running_attempts{job="remuda"} == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Steps have been queued for an hour and none runs. `remuda status RUN` says what they wait for.
      - alert: RemudaBindingSidelined
        expr: remuda_sidelined_bindings{job="remuda"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A provider is signed out or broken on some node. `remuda nodes` says which.
      - alert: RemudaAccountParked
        expr: remuda_account_parked{job="remuda"} == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Account {{ $labels.account }} has been at its vendor's limit for six hours.
      - alert: RemudaBudgetNearlySpent
        expr: remuda_budget_spent{job="remuda"} / remuda_budget_limit{job="remuda"} > 0.9
        labels: {severity: warning}
        annotations:
          summary: Budget {{ $labels.budget }} is {{ $value | humanizePercentage }} spent.
      - alert: RemudaTurnsFailing
        expr: |
          sum by (provider) (increase(remuda_turns_total{job="remuda",category!~"success|canceled"}[1h])) >= 5
          and
          sum by (provider) (increase(remuda_turns_total{job="remuda",category!~"success|canceled"}[1h]))
            / sum by (provider) (increase(remuda_turns_total{job="remuda"}[1h])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most of the last hour's {{ $labels.provider }} turns failed.
