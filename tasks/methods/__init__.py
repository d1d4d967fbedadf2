"""What to ask a model, for each way of getting an answer. Importing a method loads no torch."""
