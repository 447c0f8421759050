from yurt.sizing.workers import least_memory, with_services

__all__ = ["least_memory", "with_services"]
