"""A model on a server with OpenAI's chat API."""
