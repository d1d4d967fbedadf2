"""Features, probes and classifiers, and their cross-validation."""
