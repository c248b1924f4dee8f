"""What people ask about the cluster: status, metrics and checks. Nothing here decides anything."""
