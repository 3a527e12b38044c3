"""Writes out what a tag names, knowing only docs/format.md: `format_reader.py STORE TAG DEST`.

It must never import the package, or it would prove nothing about that page.
"""

import hashlib
import json
import os
import re
import sys
import zlib
from pathlib import Path

import zstandard


def number(data):
    return int.from_bytes(data, "big")


def require(condition, problem):
    if not condition:
        sys.exit(problem)


class Reader:
    def __init__(self, root):
        self.root = root
        self.config = json.loads((root / ".cas/config.json").read_bytes())
        require(self.config["format"] <= 3, "newer format")
        self.digest_bytes = len(self.hash(b"")) // 2
        erased = root / ".cas/erased.json"
        self.erased = json.loads(erased.read_bytes())["ids"] if erased.exists() else []

    def hash(self, data):
        return hashlib.new(self.config["algorithm"], data).hexdigest()

    def tag(self, name):
        raw = name.encode()
        key = re.sub(rb"[^a-z0-9_-]", lambda byte: b"%%%02x" % byte[0][0], raw).decode()
        if len(key) > 200:
            key = f"{key[:128]}={hashlib.sha256(raw).hexdigest()}"
        return json.loads((self.root / ".cas/tags" / key).read_bytes())["history"][-1]["id"]

    def rows(self, key, table):
        require(table[:4] == b"CAS2", "no table")
        buckets_at = 9 + 16 * number(table[5:9])
        checksum_at = buckets_at + 8 * 2 ** table[4]
        checksum = zlib.crc32(key.encode() + table[:checksum_at])
        require(checksum == number(table[checksum_at : checksum_at + 4]), "bad header")
        body, start = table[checksum_at + 4 :], 0
        for at in range(buckets_at, checksum_at, 8):
            end = number(table[at : at + 4])
            require(zlib.crc32(body[start:end]) == number(table[at + 4 : at + 8]), "bad bucket")
            start = end
        width = self.digest_bytes + 26
        return [body[at : at + width] for at in range(0, len(body), width)]

    def rows_in_packs(self, digest_and_kind):
        for path in self.root.glob(".cas/packs/*"):
            pack = path.read_bytes()
            rows = self.rows(f".cas/packs/{path.name}", pack[-4 - number(pack[-4:]) : -4])
            yield from (row for row in rows if row.startswith(digest_and_kind))

    def rows_in_index(self, digest_and_kind):
        current = self.root / ".cas/index/current"
        for name in json.loads(current.read_bytes()) if current.exists() else ():
            key = f".cas/index/{name}"
            rows = self.rows(key, (self.root / key).read_bytes())
            yield from (row for row in rows if row.startswith(digest_and_kind))

    def chunk(self, digest_and_kind, hints):
        for row in [*hints, *self.rows_in_packs(digest_and_kind)]:
            place = row[self.digest_bytes + 1 :]
            if not (pack := self.root / ".cas/packs" / place[:12].hex()).exists():
                continue
            data = pack.read_bytes()[number(place[12:16]) :][: number(place[16:20])]
            if codec := place[24]:
                planes, data = zstandard.decompress(data), bytearray(number(place[20:24]))
                for plane in range(codec):
                    length = len(data[plane::codec])
                    data[plane::codec], planes = planes[:length], planes[length:]
            if self.hash(data) == digest_and_kind[:-1].hex():
                return bytes(data)
        sys.exit("lost chunk")

    def read(self, object_id):
        require(object_id not in self.erased, "erased")
        depth, width = self.config["depth"], self.config["width"]
        folders = [object_id[level * width :][:width] for level in range(depth)]
        name = "/".join([*folders, object_id[depth * width :]])
        recipes = self.root.glob(f".cas/recipes/{object_id[:2]}/{object_id[2:]}.*")
        if loose := [*self.root.glob(name), *self.root.glob(f"{name}.*")]:
            data = loose[0].read_bytes()
        elif recipe := next(recipes, None):
            rows = self.rows(str(recipe.relative_to(self.root)), recipe.read_bytes())
            data = b"".join(self.chunk(row[: self.digest_bytes + 1], [row]) for row in rows)
        else:
            wanted = bytes.fromhex(object_id) + b"b"
            data = self.chunk(wanted, self.rows_in_index(wanted))
        require(self.hash(data) == object_id, "wrong hash")
        return data

    def write(self, object_id, path):
        manifest = json.loads(self.read(object_id))
        title, value = manifest["class"], manifest["value"]
        if title == "cas.Output":
            self.write(value["value"]["hash_str"], path)
        elif title == "cas.Directory":
            self.write_folder(value["entries"], path)
        else:
            path.write_bytes(self.read(value["data"]["hash_str"]))

    def write_folder(self, entries, path):
        path.mkdir()
        for entry in entries:
            child = path / file_name(entry["name"])
            if entry["kind"] == "folder":
                self.write(entry["ref"]["hash_str"], child)
            elif entry["kind"] == "symlink":
                child.symlink_to(file_name(entry["target"]))
            else:
                child.write_bytes(self.read(entry["ref"]["hash_str"]))
                child.chmod(0o755 if entry["executable"] else 0o644)


def file_name(text):
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


if __name__ == "__main__":
    reader = Reader(Path(sys.argv[1]))
    reader.write(reader.tag(sys.argv[2]), Path(sys.argv[3]))
    require("cas_manifest" not in sys.modules, "the package was imported")
