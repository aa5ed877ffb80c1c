"""Samples as tensors of bytes, for a torchmetrics state.

They are MessagePack, since unpickling a checkpoint's state could run code.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain, groupby
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from ioukit._migrations.states import EVALUATION_VERSION, get_state_version
from ioukit.evaluation._samples import Sample


def encode_samples(samples: Mapping[str, list[Sample]]) -> Tensor:
    """Encode the samples of each format."""
    return _encode_state({"version": EVALUATION_VERSION, "samples": samples})


def encode_batch(batch: Sample, fmt: str) -> Tensor:
    """Encode the result of `copy_batches`, so that batches with equal dtypes decode as one."""
    dtypes = [{key: x.dtype.str for key, x in side.items() if key != "counts"} for side in batch]
    columns = [
        {key: x if key == "counts" else x.tobytes() for key, x in side.items()} for side in batch
    ]
    return _encode_state(
        {"version": EVALUATION_VERSION, "samples": {fmt: columns}, "dtypes": dtypes}
    )


def decode_samples(batches: Iterable[Tensor], formats: Collection[str]) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {fmt: [] for fmt in formats}
    decoder, states = msgspec.msgpack.Decoder(ext_hook=_decode_array), []
    for batch in batches:
        # `set_dtype` casts every state. Each floating-point dtype holds a byte exactly.
        content = batch if batch.dtype is torch.uint8 else batch.to(torch.uint8)
        states.append(state := decoder.decode(content.numpy(force=True).data))
        get_state_version(state)
        if state["samples"].keys() != samples.keys():
            raise ValueError(
                f"the state must hold the formats {list(samples)}; got {list(state['samples'])}"
            )
    for dtypes, group in groupby(states, lambda state: state.get("dtypes")):
        contents = [state["samples"] for state in group]
        for fmt, items in samples.items():
            if dtypes is None:
                items.extend(sample for x in contents for sample in x[fmt])
            else:
                sides = zip(*(x[fmt] for x in contents), strict=True)
                detections, objects = map(_join_columns, sides, dtypes)
                items.append((detections, objects))
    return samples


def _join_columns(batches: Collection[dict[str, Any]], dtypes: dict[str, str]) -> dict[str, Any]:
    columns: dict[str, Any] = {
        key: np.frombuffer(b"".join([x[key] for x in batches]), dtype)
        for key, dtype in dtypes.items()
    }
    counts = list(chain.from_iterable(x["counts"] for x in batches))
    return columns | {"boxes": columns["boxes"].reshape(-1, 4), "counts": counts}


def _encode_state(state: dict[str, Any]) -> Tensor:
    content = bytearray(msgspec.msgpack.encode(state, enc_hook=_encode_array))
    return torch.frombuffer(content, dtype=torch.uint8)


def _encode_array(array: Any) -> msgspec.msgpack.Ext:
    fields = array.dtype.str, array.shape, array.tobytes()
    return msgspec.msgpack.Ext(0, msgspec.msgpack.encode(fields))


def _decode_array(code: int, content: memoryview) -> Any:
    dtype, shape, values = msgspec.msgpack.decode(content)
    return np.frombuffer(values, dtype).reshape(shape)
