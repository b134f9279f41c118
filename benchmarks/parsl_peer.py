"""A function under Parsl's own resource monitor, sampled every 100 ms. By default its messages are thrown away."""

import logging
import tempfile

from parsl.monitoring.radios.base import MonitoringRadioSender, RadioConfig
from parsl.monitoring.remote import monitor_wrapper


class Silent(RadioConfig, MonitoringRadioSender):
    def create_sender(self):
        return self

    def create_receiver(self, **arguments):
        raise NotImplementedError("nothing listens")

    def send(self, message):
        pass


def under_parsl_monitor(function, radio=None):
    wrapped, args, kwargs = monitor_wrapper(
        f=function,
        args=(),
        kwargs={},
        x_try_id=0,
        x_task_id=0,
        radio_config=radio or Silent(),
        run_id="benchmark",
        logging_level=logging.CRITICAL,
        sleep_dur=0.1,
        monitor_resources=True,
        run_dir=tempfile.gettempdir(),
    )
    return lambda: wrapped(*args, **kwargs)
