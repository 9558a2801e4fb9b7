"""What goes around a training loop: checkpoints, summaries and curves."""

__all__: list[str] = []
