from tests.gpu.nvml_fixtures import containers, machine, nvml_libraries

__all__ = ["containers", "machine", "nvml_libraries"]
