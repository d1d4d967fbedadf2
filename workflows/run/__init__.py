"""A job's way to complete: single runs, sweeps, dry runs, generation, and fitting a lens."""
