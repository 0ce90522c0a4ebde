import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

import probekit as pk
from probekit import formats

READERS = [(pk.load_process, "transitions"), (pk.read_sequences, "tokens")]


def header(shape, dtype="<f8"):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return path


@pytest.mark.parametrize(("read", "key"), READERS)
@pytest.mark.parametrize(
    "claim", [header((10**6, 10**6)), header((10**12, 0)), header((100,), "<U100000000")],
    ids=["numbers", "empty rows", "strings"],
)  # fmt: skip
def test_an_archive_that_claims_terabytes_is_refused(tmp_path, read, key, claim):
    with pytest.raises(pk.ProbekitError, match="it again"):
        read(write_archive(tmp_path / "big.npz", {key: claim}))


def test_an_npy_that_claims_terabytes_is_refused(tmp_path):
    (tmp_path / "big.npy").write_bytes(header((10**6, 10**6)))
    with pytest.raises(pk.ProbekitError, match="not a whole"):
        pk.read_sequences(tmp_path / "big.npy")


def test_the_limit_is_on_all_arrays_together_and_comes_before_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ARRAY_BYTES", 20_000_000)
    np.savez_compressed(tmp_path / "p.npz", *[np.zeros(10**6)] * 3)
    load = pk.load_process
    tracemalloc.start()
    try:
        with pytest.raises(pk.ProbekitError, match="limit"):
            load(tmp_path / "p.npz")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_beliefs_beside_the_tokens_are_never_unpacked(tmp_path):
    tokens = header((1, 2), "|u1") + b"\1\0"
    path = write_archive(tmp_path / "s.npz", {"tokens": tokens, "beliefs": b"not an array"})
    assert pk.read_sequences(path).tokens[0].tolist() == [1, 0]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("read", "key"), READERS)
def test_pickles_are_never_loaded(tmp_path, read, key):
    np.savez(tmp_path / "p.npz", **{key: np.array([Touches(tmp_path / "ran")])})
    with pytest.raises(pk.ProbekitError, match="pickled"):
        read(tmp_path / "p.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("read", [pk.load_process, pk.read_sequences])
def test_a_text_file_past_the_limit_is_refused_unread(tmp_path, read):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(200_000_000)
    with pytest.raises(pk.ProbekitError, match="past the limit"):
        read(tmp_path / "big.json")
