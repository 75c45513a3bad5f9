"""Writes Avro and Protobuf for tests, with the libraries alone."""

import base64
import functools
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import fastavro
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.type import latlng_pb2


def record(name, /, **fields):
    """Return an Avro schema."""
    return {"type": "record", "name": name, "fields": [{"name": key, "type": fields[key]} for key in fields]}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def array(items):
    return {"type": "array", "items": items}


def avro(schema, event):
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, event)
    return output.getvalue()


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def zigzag(number):
    return varint(2 * number if number >= 0 else -2 * number - 1)


class Proto:
    """A compiled `.proto` file. `imports` has the text of others, by name without the suffix."""

    def __init__(self, text, **imports):
        self.text = text
        self._sources = {**imports, "events": text}

    @functools.cached_property
    def descriptor_set(self):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in self._sources.items():
                Path(folder, f"{name}.proto").write_text(text)
            protoc = [
                sys.executable,
                "-m",
                "grpc_tools.protoc",
                "-I.",
                f"-I{Path(latlng_pb2.__file__).parents[2]}",
            ]
            subprocess.run([*protoc, "--include_imports", "-oout", "events.proto"], cwd=folder, check=True)
            return Path(folder, "out").read_bytes()

    @functools.cached_property
    def _files(self):
        return descriptor_pb2.FileDescriptorSet.FromString(self.descriptor_set).file

    @functools.cached_property
    def _pool(self):
        pool = descriptor_pool.DescriptorPool()
        for file in self._files:
            pool.Add(file)
        return pool

    @property
    def serialized(self):
        """The form that Confluent's registry gives."""
        return base64.b64encode(self._files[-1].SerializeToString()).decode()

    def __getitem__(self, name):
        """Return a message class."""
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))
