import psutil
import pytest

from advdim import memory

V2 = {"a/memory.max": "1000\n", "a/memory.current": "700", "a/memory.stat": "anon 600\ninactive_file 100\n"}
V1 = {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "600"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/a/b\n", V2 | {"a/b/memory.max": "max\n"}), ("4:memory:/docker/1f\n3:cpu:/\n0::/\n", V1)],
)
def test_a_container_has_only_its_own_memory(tmp_path, membership, files):
    assert memory.available(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.5)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 400
