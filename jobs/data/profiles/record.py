"""The base of stored profiles. It writes arrays into JSON as Base64."""

import base64
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from evenkeel.monitor.common.arrays import Array


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


def _validator(dtype: str) -> PlainValidator:
    def to_array(value: str | Array) -> Array:
        if isinstance(value, str):
            return np.frombuffer(base64.b64decode(value), dtype)
        return np.asarray(value, dtype)

    return PlainValidator(to_array)


_AS_TEXT = PlainSerializer(lambda array: base64.b64encode(array.tobytes()).decode(), return_type=str)

Floats = Annotated[Array, _validator("<f8"), _AS_TEXT]
Hashes = Annotated[Array, _validator("<u8"), _AS_TEXT]
Counts = Annotated[Array, _validator("<i8"), _AS_TEXT]
