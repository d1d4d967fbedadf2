"""From a run's rows to its metrics, figures and pages."""
