"""The web dashboard and the Prometheus metrics. Both see the cluster as the account that runs them may."""
