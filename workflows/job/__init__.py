"""Options, data and model become a checked job, which any executor can score."""
