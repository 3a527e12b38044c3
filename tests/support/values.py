"""Round trips through the built-in serializers, and folder trees as plain data."""

import os
import stat

from cas_manifest import SerializableRegistry


def round_trip(serializer, value, fs):
    with SerializableRegistry(fs, [serializer]).open(serializer.dump(value, fs)) as back:
        return back


def make_tree(root, tree):
    """A dict is a folder, bytes are a file, `(bytes,)` is an executable and text is a symlink."""
    os.mkdir(root)
    for name, content in tree.items():
        path = os.path.join(root, name)
        if isinstance(content, dict):
            make_tree(path, content)
        elif isinstance(content, str):
            os.symlink(content, path)
        else:
            with open(path, "xb") as file:
                file.write(content[0] if isinstance(content, tuple) else content)
            os.chmod(path, 0o755 if isinstance(content, tuple) else 0o644)
    return root


def read_tree(root):
    """The inverse of `make_tree`."""
    tree = {}
    for name in os.listdir(root):
        path = os.path.join(root, name)
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            tree[name] = os.readlink(path)
        elif stat.S_ISDIR(mode):
            tree[name] = read_tree(path)
        else:
            with open(path, "rb") as file:
                tree[name] = (file.read(),) if mode & stat.S_IXUSR else file.read()
    return tree
