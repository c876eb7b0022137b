"""Reads what a run has written for TensorBoard."""

import struct

from tensorboardX.proto.event_pb2 import Event


def scalars(folder):
    for path in folder.glob("events*"):
        with path.open("rb") as file:
            while header := file.read(12):
                event = Event.FromString(file.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4])
                yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)
