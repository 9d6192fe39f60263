"""The policy, and the cascade that applies it to the methods' results."""
