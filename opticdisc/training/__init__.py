"""Training of the models and the policies, and tuning of a policy, on labelled sets."""
