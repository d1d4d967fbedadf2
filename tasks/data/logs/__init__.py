"""Other tools' layouts."""
