from yurt.scaling.journal import Scaling

__all__ = ["Scaling"]
