"""CPU time and memory of every interface and stage, beside any peer, in one run."""
