"""Where `workflows/local.py` finds `group_of`, until it imports that from example.py."""

from reslens.tasks.data.example import group_of

__all__ = ["group_of"]
