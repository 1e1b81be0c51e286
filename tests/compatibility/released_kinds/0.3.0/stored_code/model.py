from network import build, loss, metrics

__all__ = ["build", "loss", "metrics"]
