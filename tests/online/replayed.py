import shutil

DAY = ["base", "delta-1", "delta-2", "delta-3"]
RELEASES = [f"2024050{day}/{name}" for day in (1, 2) for name in DAY] + ["20240503/base"]


class Replayed:
    """A copy of an output whose donefiles grow by one line at a time."""

    def __init__(self, finished, path):
        self.path, self._finished, self.count = path, finished, 0
        shutil.copytree(finished, path, ignore=shutil.ignore_patterns("xbox_*"))

    def publish(self):
        release = RELEASES[self.count]
        name = "xbox_base_done.txt" if "base" in release else "xbox_patch_done.txt"
        lines = (self._finished / name).read_text().splitlines(keepends=True)
        count = sum(("base" in each) == ("base" in release) for each in RELEASES[: self.count + 1])
        (self.path / "draft").write_text("".join(lines[:count]))
        (self.path / "draft").rename(self.path / name)
        self.count += 1
        return release
