"""Writes each AMD code object in a library's uncompressed offload bundles as TARGET.N.co."""

import re
import struct
import sys
from pathlib import Path

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"


def main(bundles: Path, folder: Path) -> None:
    data = bundles.read_bytes()
    for number, found in enumerate(re.finditer(MAGIC, data)):
        (entries,) = struct.unpack_from("<Q", data, found.end())
        at = found.end() + 8
        for _ in range(entries):
            offset, size, name_size = struct.unpack_from("<3Q", data, at)
            at += 24 + name_size
            target = data[at - name_size : at].decode().rpartition("-")[2]
            if target.startswith("gfx"):
                start = found.start() + offset
                (folder / f"{target}.{number}.co").write_bytes(data[start : start + size])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
