"""What the orchestrator and the workers both need."""
