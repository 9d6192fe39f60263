"""PACS integration: receiving photographs, and sending results."""
