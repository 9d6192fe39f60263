"""Repeating fusion, one method, or failed jobs on stored photographs."""
