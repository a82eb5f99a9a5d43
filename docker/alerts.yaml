# Prometheus alert rules. None needs the groups' names, so they work on any scrape.
groups:
  - name: evenrank
    rules:
      # Searches that ask for no hits, or that are meant to keep the engine's order, are left out.
      - record: index:evenrank_searches:rate10m
        expr: sum by (index, status) (rate(evenrank_searches_total{reason!~"shadow|control|opted_out|no_constraint|size_zero"}[10m]))
      - record: index:evenrank_coverage:ratio
        expr: |
          1 - (
            sum by (index) (index:evenrank_searches:rate10m{status=~"skipped|degraded"})
            or 0 * sum by (index) (index:evenrank_searches:rate10m)
          ) / (sum by (index) (index:evenrank_searches:rate10m) > 0)

      - alert: EvenrankCoverageFalls
        expr: index:evenrank_coverage:ratio < 0.8 * avg_over_time(index:evenrank_coverage:ratio[1d] offset 1h)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Fewer searches on {{ $labels.index }} get a fair page than over the last day."
          description: "See which `reason` rose in evenrank_searches_total. The application may have changed its searches."

      - alert: EvenrankDegradedSearches
        expr: |
          sum by (index) (index:evenrank_searches:rate10m{status="degraded"})
            / sum by (index) (index:evenrank_searches:rate10m) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of searches on {{ $labels.index }} are degraded."
          description: "Callers get the engine's own order. The proxy's log has the cause."

      # The first half is for scope = "query", whose shortfall includes that of its small groups.
      - alert: EvenrankGroupBehind
        expr: |
          (
            sum by (index, policy) (rate(evenrank_shortfall_total[1h]))
              / sum by (index, policy) (rate(evenrank_cost_of_fairness_count[1h])) > 0.1
            unless on (index, policy) evenrank_ledger_due{scope="traffic"}
          ) or max by (index, policy) (evenrank_ledger_owed{scope="traffic"} / evenrank_ledger_due) > 0.05
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A group on {{ $labels.index }} gets less exposure than the policy {{ $labels.policy }} requires."
          description: "Run `evenrank audit` on the log, or read /ledger. A larger `window` or `max_cost` may help."

      - alert: EvenrankGroupMissing
        expr: |
          sum by (index, policy, group) (rate(evenrank_missing_groups_total[30m]))
            / on (index, policy) group_left
            sum by (index, policy) (rate(evenrank_cost_of_fairness_count[30m])) > 0.5
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Most searches on {{ $labels.index }} find no document of a group that has a share."
          description: "Check the spelling in `shares`, and that the group's documents are in the index."

      - alert: EvenrankIndexNotReady
        expr: min by (index) (evenrank_index_ready) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Searches on {{ $labels.index }} cannot be reranked."
          description: "/ready says why."

      - alert: EvenrankLedgerDown
        expr: min(evenrank_ledger_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The ledger's store does not answer."
          description: "Searches that need it go on, as degraded. The proxy's log has the cause."
