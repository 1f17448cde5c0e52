"""Telling a model file's format from its bytes, whatever its name says."""

import struct
import tarfile
import zipfile
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.files import explain_impostor
from modeltool.core.limits import MAX_MODEL_BYTES, MAX_PICKLE_BYTES, MAX_TENSORS, check_limit

PROGRAMS = ("torchscript", "pt2")  # formats that hold code, and become ONNX on opening
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def cut_off(path: Path) -> InputError:
    return InputError(f"'{path}' is cut off or damaged. Copy or download it again.")


def sniff(path: Path) -> str:
    """One of folder, torch-zip, torch-legacy, safetensors, shard-index, torchscript, pt2, onnx, tflite."""
    if path.is_dir():
        return "folder"
    explain_impostor(path)
    check_limit(path.stat().st_size, MAX_MODEL_BYTES, "bytes", path)
    with path.open("rb") as file:
        head = file.read(64)
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK\x03\x04"):
        return _sniff_zip(path)
    if head[8:9] == b"{" and struct.unpack("<Q", head[:8])[0] < 2**31:
        return "safetensors"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head and not tarfile.is_tarfile(path):
        return "torch-legacy"
    if head.lstrip().startswith(b"{"):
        return "shard-index"
    if head.startswith(b"\x08") and head[1:2] < b"\x40":  # field 1 of a ModelProto: the IR version
        return "onnx"
    if head.startswith(b"\x1f\x8b") or tarfile.is_tarfile(path):
        raise InputError(f"'{path}' is a tar or gzip archive. Unpack it, and pass the model file inside.")
    if head.startswith(b"\x80"):
        raise InputError(f"'{path}' is cut off, or a pickle that torch.save did not write. Save it with that.")
    raise InputError(f"'{path}' is not a model file. Pass a PyTorch checkpoint, a safetensors or an ONNX file.")


def _sniff_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError) as error:
        raise cut_off(path) from error
    check_limit(len(members), MAX_TENSORS, "archive members", path)
    check_limit(sum(member.file_size for member in members), MAX_MODEL_BYTES, "unpacked bytes", path)
    sizes = {member.filename.partition("/")[2]: member.file_size for member in members}
    if "constants.pkl" in sizes:
        return "torchscript"
    if "archive_format" in sizes or any("serialized_exported_program" in m.filename for m in members):
        return "pt2"
    if "data.pkl" not in sizes:
        raise InputError(f"'{path}' is a zip archive, but no checkpoint. Pass the file that torch.save wrote.")
    check_limit(sizes["data.pkl"], MAX_PICKLE_BYTES, "bytes of pickle", path)
    return "torch-zip"
