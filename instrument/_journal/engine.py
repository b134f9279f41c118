"""The attributes that every engine's tasks share. The integrations write them and the analysis reads them."""

NAME = "instrument.engine.name"  # dask, ray or parsl
TASK_ID = "instrument.engine.task_id"  # a string, the same for every try
TRY = "instrument.engine.try"  # from 0
DEPENDENCIES = "instrument.engine.dependencies"  # the task ids whose results it takes
RESULT_SIZE = "instrument.engine.result_size"  # bytes
WORKER = "instrument.engine.worker"  # where several workers share a process, this tells them apart
