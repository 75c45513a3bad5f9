"""Builds Protobuf descriptors from compiled schemas, or from `.proto` text with protoc."""

import base64
import contextlib
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc_tools
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.textfile import read_text

MAX_SCHEMA_BYTES = 8 << 20
PROTOC_SECONDS = 30

_ROOT = "geowatch_schema.proto"
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
_GOOGLE_FILE = re.compile(r"(google/(?:protobuf|type)/[a-z_]+)\.proto")
_DECIMAL = """
    syntax = "proto3";
    package confluent.type;
    message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }
"""
_CONFLUENT_FILES = {
    "confluent/type/decimal.proto": _DECIMAL,
    "confluent/types/decimal.proto": 'syntax = "proto3"; import public "confluent/type/decimal.proto";',
    "confluent/meta.proto": """
        syntax = "proto3";
        package confluent;
        import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }
    """,
}
"""Serializers do not register these imports, nor Google's, because they expect every reader to have them."""


class SchemaFiles:
    """The files of one schema. Each schema has its own pool, because its versions reuse the same names."""

    def __init__(self) -> None:
        self._pool = DescriptorPool()
        self._files: dict[str, FileDescriptorProto] = {}

    def add_registered(self, text: str, name: str = _ROOT) -> FileDescriptor:
        """Add a file from a registry, which is a descriptor in base64 or `.proto` text."""
        try:
            file = FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
        except (ValueError, DecodeError):
            file = self._compile(text, None)[-1]
        file.name = name
        return self._add(file)

    def add_from_disk(self, path: Path) -> list[FileDescriptor]:
        """Add a descriptor set, or a `.proto` file. Imports are found in the folder of that file."""
        if path.suffix.lower() == ".proto":
            files = self._compile(read_text(path, MAX_SCHEMA_BYTES), path.absolute().parent)
        else:
            files = _read_descriptor_set(path)
        return [self._add(file) for file in files]

    def _add(self, file: FileDescriptorProto) -> FileDescriptor:
        if file.name not in self._files:
            for name in file.dependency:
                if name not in self._files and not self._add_built_in(name):
                    raise BadInput(
                        f"The schema imports {printable(name, 100)}, which is missing. "
                        "Register it as a reference, or run protoc with --include_imports."
                    )
            try:
                self._pool.AddSerializedFile(file.SerializeToString())
            except TypeError as error:
                raise BadInput(
                    f"This is not a valid Protobuf schema: {printable(str(error), 200)}."
                ) from None
            self._files[file.name] = file
        found: FileDescriptor = self._pool.FindFileByName(file.name)
        return found

    def _add_built_in(self, name: str) -> bool:
        if name in _CONFLUENT_FILES:
            self.add_registered(_CONFLUENT_FILES[name], name)
        elif google := _GOOGLE_FILE.fullmatch(name):
            with contextlib.suppress(ModuleNotFoundError):
                module = importlib.import_module(google[1].replace("/", ".") + "_pb2")
                self._add(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        return name in self._files

    def _compile(self, text: str, imports: Path | None) -> list[FileDescriptorProto]:
        """Return the file after its imports. protoc runs in its own process, so it cannot end this one."""
        for name in _IMPORT.findall(text):
            if name not in self._files:
                self._add_built_in(name)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / _ROOT).write_text(text, "utf-8", "replace")
            (folder / "known").write_bytes(FileDescriptorSet(file=self._files.values()).SerializeToString())
            command = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
            if imports is not None:
                command += [f"-I{imports}", f"-I{Path(grpc_tools.__file__).with_name('_proto')}"]
            command += ["--descriptor_set_in=known", "--descriptor_set_out=out", "--include_imports", _ROOT]
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, timeout=PROTOC_SECONDS)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise BadInput(f"Cannot run protoc: {printable(str(error), 200)}.") from None
            if done.returncode:
                reason = done.stderr.replace(_ROOT.encode() + b":", b"line ").strip().replace(b"\n", b" ")
                raise BadInput(f"protoc cannot compile the schema: {printable(reason, 300)}")
            return _read_descriptor_set(folder / "out")


def _read_descriptor_set(path: Path) -> list[FileDescriptorProto]:
    try:
        with path.open("rb") as file:
            files = FileDescriptorSet.FromString(file.read(MAX_SCHEMA_BYTES)).file
    except OSError as error:
        raise BadInput(f"It cannot be read: {error.strerror}.") from None
    except DecodeError:
        files = FileDescriptorSet().file
    if not files:
        raise BadInput(
            "This is not a descriptor set. An Avro schema must end in .avsc, and Protobuf text in .proto."
        )
    return list(files)


def find_message(files: list[FileDescriptor], name: str | None, setting: str = "message") -> Descriptor:
    """Return the message type with this full name. Without a name, the last file must have only one."""
    candidates = list(files[-1].message_types_by_name.values())
    if name is None and len(candidates) == 1:
        return candidates[0]
    with contextlib.suppress(KeyError):
        found: Descriptor = files[-1].pool.FindMessageTypeByName((name or "").lstrip("."))
        return found
    problem = "" if name is None else f"The schema has no message {printable(name, 100)}. "
    known = printable(", ".join(message.full_name for message in candidates), 400)
    raise BadInput(f"{problem}Set {setting} to the full name of a type. The schema has: {known or 'none'}.")
