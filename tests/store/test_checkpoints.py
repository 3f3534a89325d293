import re
import shutil
import zipfile

import pytest
import torch
from torch.utils.serialization import config

from lightning_unlearn import UnlearningError
from lightning_unlearn.store import checkpoints
from tests.support import ROOT, flip, same_bits

TENSORS = {"weight": torch.arange(12.0).reshape(3, 4), "count": torch.tensor([7])}


def refusals(path, flips):
    """Load a file with each flip in turn. Whatever is not refused must be right."""
    expected, refused = checkpoints.load(path)["tensors"], 0
    for place, bits in flips:
        flip(path, place, bits)
        try:
            assert same_bits(checkpoints.load(path)["tensors"], expected), (place, bits)
        except UnlearningError as error:
            assert str(path) in str(error)
            refused += 1
        flip(path, place, bits)
    return refused


def test_a_flip_in_any_byte_is_refused_or_harmless(tmp_path):
    checkpoints.save(path := tmp_path / "kept.pt", {"tensors": TENSORS})
    size = path.stat().st_size
    assert refusals(path, [(place, 1 << place % 8) for place in range(size)]) >= size - 30  # all but the seal's name


def test_a_file_of_format_1_is_checked_by_its_crcs_and_its_directory(tmp_path):
    path = tmp_path / "sums.pt"
    shutil.copy(ROOT / "tests/fixtures/ridge-format-1/state/sums-0002.pt", path)
    with zipfile.ZipFile(path) as archive:
        directory, first = archive.start_dir, archive.read("archive/data/0")
    content = path.read_bytes()
    assert refusals(path, [(content.index(first), 1), (content.index(b"tensors"), 2)]) == 2
    entry = content.index(b"archive/data/0", directory) - 46
    assert refusals(path, [(entry + place, 16) for place in range(60)]) > 30


@pytest.mark.parametrize("keep", [0, 10, -70])
def test_a_truncated_file_is_refused(tmp_path, keep):
    checkpoints.save(path := tmp_path / "kept.pt", {"tensors": TENSORS})
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UnlearningError, match=re.escape(str(path))):
        checkpoints.load(path)


def test_a_checksum_pins_a_file_against_an_intact_other(tmp_path):
    checksum = checkpoints.save(path := tmp_path / "kept.pt", {"tensors": TENSORS})
    assert same_bits(checkpoints.load(path, checksum)["tensors"], TENSORS)
    assert checkpoints.check_intact(path) == checksum
    checkpoints.save(path, {"tensors": TENSORS | {"count": torch.tensor([8])}})
    with pytest.raises(UnlearningError, match="not the file that the ledger recorded"):
        checkpoints.load(path, checksum)


def test_a_sealed_file_is_an_ordinary_one(tmp_path):
    checkpoints.save(path := tmp_path / "kept.pt", {"tensors": TENSORS})
    for mmap in (False, True):
        content = torch.load(path, weights_only=True, mmap=mmap)
        assert content["format_version"] == 2 and same_bits(content["tensors"], TENSORS)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_a_users_file_without_checksums_loads(tmp_path):
    torch.save(TENSORS, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with config.patch({"save.compute_crc32": False}):
        torch.save(TENSORS, tmp_path / "quick.pt")
    assert all(same_bits(checkpoints.load(tmp_path / name), TENSORS) for name in ("old.pt", "quick.pt"))
