"""A stand-in nvidia-smi: the queries that the hardware checks make, answered by NVML through `pynvml`."""

import sys

import pynvml as nvml

nvml.nvmlInit()
options = dict(argument[2:].split("=") for argument in sys.argv[1:])
for index in range(nvml.nvmlDeviceGetCount()):
    device = nvml.nvmlDeviceGetHandleByIndex(index)
    memory, uuid = nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2), nvml.nvmlDeviceGetUUID(device)
    if options.get("id", uuid) != uuid:
        continue
    if "query-compute-apps" in options:
        for process in nvml.nvmlDeviceGetComputeRunningProcesses(device):
            print(process.pid, process.usedGpuMemory >> 20, sep=", ")
        continue
    values = {
        "index": index,
        "uuid": uuid,
        "name": nvml.nvmlDeviceGetName(device),
        "driver_version": nvml.nvmlSystemGetDriverVersion(),
        "memory.total": memory.total >> 20,
        "memory.used": memory.used >> 20,
        "utilization.gpu": nvml.nvmlDeviceGetUtilizationRates(device).gpu,
        "power.draw": nvml.nvmlDeviceGetPowerUsage(device) / 1000,
    }
    print(*(values[field] for field in options["query-gpu"].split(",")), sep=", ")
