"""The long-running orchestrator, and its status and metrics."""
