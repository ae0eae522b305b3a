"""The experiments of both papers: the protocol, the baselines, and the report."""
