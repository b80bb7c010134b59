"""Records, and the logs that hold them one to a line."""

from autotune.records.log import read_log
from autotune.records.record import DeviceKey, ErrorNumber, Record

__all__ = ["DeviceKey", "ErrorNumber", "Record", "read_log"]
