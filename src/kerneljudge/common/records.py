"""The base of everything that is stored or sent between processes."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Deferred, because a process uses few of the records that it imports.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")
