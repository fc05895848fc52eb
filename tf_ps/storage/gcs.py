"""Google Cloud Storage whose listings have every folder."""

from pyarrow import fs


class Gcs(fs.GcsFileSystem):
    """pyarrow lists a folder only if a marker object stands for it, and few programs write one."""

    def get_file_info(
        self, wanted: str | list[str] | fs.FileSelector
    ) -> fs.FileInfo | list[fs.FileInfo]:
        if isinstance(wanted, fs.FileSelector):
            return super().get_file_info(wanted) if wanted.recursive else self._children(wanted)
        if not isinstance(wanted, str):
            return [self.get_file_info(path) for path in wanted]
        info = super().get_file_info(wanted)
        # pyarrow takes a failure of its own look for objects below the name as "not found".
        if info.type == fs.FileType.NotFound and self._children(fs.FileSelector(wanted, True)):
            return fs.FileInfo(wanted, fs.FileType.Directory)
        return info

    def _children(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        top, children = selector.base_dir.rstrip("/"), {}
        for info in super().get_file_info(fs.FileSelector(top, selector.allow_not_found, True)):
            name, is_deeper, _ = info.path[len(top) + 1 :].partition("/")
            child = fs.FileInfo(f"{top}/{name}", fs.FileType.Directory) if is_deeper else info
            if name:
                children[name, child.type] = child
        return list(children.values())
