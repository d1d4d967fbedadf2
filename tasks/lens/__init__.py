"""From residual vectors to measures."""
