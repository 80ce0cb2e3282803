"""One line for each event on standard error, as text or as JSON."""

import logging
from datetime import UTC, datetime

import orjson

from twinserve_common.settings import Logs

_PACKAGES = "twinserve_cli", "twinserve_common", "twinserve_gateway"


def fields(**values: object) -> dict[str, object]:
    """For a logging call's `extra`. Those that are None are left out."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


def set_up_logs(settings: Logs, service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(service) if settings.log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={value}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record), record.message, *pairs])


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "service": self._service,
            # orjson refuses the surrogates that stand for a path's undecodable bytes.
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(line, option=orjson.OPT_UTC_Z).decode()
