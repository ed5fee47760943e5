"""Choose the backend that the settings ask for."""

from whimbrel.core.settings import EngineSettings
from whimbrel.ops.interface import Ops


def open_backend(settings: EngineSettings) -> Ops:
    if settings.device == "reference":
        from whimbrel.ops.reference import ReferenceOps

        return ReferenceOps()
    from whimbrel.ops.cpu.backend import CpuOps

    return CpuOps(settings.threads, eager=settings.enforce_eager, exact=settings.dtype == "float32")
