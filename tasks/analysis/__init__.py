"""Statistics over stored rows: signals, classifiers, metrics and the verdict."""
