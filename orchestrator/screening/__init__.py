"""Clinical rules: flags, changes between visits, and each patient's recommended action."""
