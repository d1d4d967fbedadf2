"""`reslens serve`: a verifier behind HTTP. It needs the extra `serve`."""
