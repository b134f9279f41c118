"""NVIDIA GPUs and their readings, through NVML.

Importing this starts nothing. On a machine without a GPU the lists are empty, nothing is printed, and
`status()` says why. No call here creates a CUDA context.
"""

from instrument.gpu._devices import Device, Process, Reading, Status, device, devices, status
from instrument.gpu._visible import contexts, visible_devices

__all__ = ["Device", "Process", "Reading", "Status", "contexts", "device", "devices", "status", "visible_devices"]
