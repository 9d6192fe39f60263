"""Records, statuses, geometry and measures, none of which depends on a policy."""
