"""What every layer may import: errors, options, files and the showing of text."""
