"""The Redis queues and their messages."""
