"""No row of compressed data lands before its checksum has passed."""

import gzip
import signal
import zlib

import pytest
import zstandard
from support.program import lines, numbered, wait_until
from support.readers import count, exists, ids, letters

# These levels leave the first row as it is in the compressed bytes, where a test can change it.
CODECS = {
    "gzip": lambda text: gzip.compress(text, 0),
    "zstd": zstandard.ZstdCompressor(level=-1000, write_checksum=True).compress,
}
# The larger is above what is held in memory.
SIZES = {"small": 3_000, "large": 12_000}


def records(start, stop):
    return lines(numbered(start, stop, text="x" * 500))


def damaged(member):
    """It still decompresses, to a first row with another id."""
    assert b'{"id": 10,' in member
    return member.replace(b'{"id": 10,', b'{"id": 77,', 1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_file_lands_each_row_once_when_it_is_mended(alluvium, table, tmp_path, codec, size):
    first, second = CODECS[codec](records(0, 10)), CODECS[codec](records(10, SIZES[size]))
    (tmp_path / "in").write_bytes(first + damaged(second))
    log = alluvium.ingest("in", table, "--flush-messages", 1000, code=1)["log"]
    assert ids(table) == list(range(10))
    assert f"at byte {len(first)} is damaged" in log
    (tmp_path / "in").write_bytes(first + damaged(second)[:-20])
    assert "middle of its compressed data" in alluvium.ingest("in", table)["log"]
    assert ids(table) == list(range(10))
    (tmp_path / "in").write_bytes(first + second)
    alluvium.ingest("in", table)
    assert ids(table) == list(range(SIZES[size]))
    assert alluvium.ingest("in", table)["commits"] == 0


def test_a_file_that_is_cut_anywhere_lands_only_its_whole_members(alluvium, table, tmp_path):
    first, second = gzip.compress(b'{"id": 0}\n{"id":'), gzip.compress(b" 1}\n" + lines(numbered(2, 4)))
    for length in (1, 5, 12, len(second) - 8, len(second) - 1):
        (tmp_path / "in").write_bytes(first + second[:length])
        assert "middle of its compressed data" in alluvium.ingest("in", table)["log"]
        assert ids(table) == [0]
    (tmp_path / "in").write_bytes(first + second)
    assert alluvium.ingest("in", table)["dead_letters"] == 0
    assert ids(table) == [0, 1, 2, 3]


def test_damage_is_not_taken_for_another_format(alluvium, table, tmp_path):
    text = records(0, 1000)
    (tmp_path / "in").write_bytes(gzip.compress(text, 0).replace(b'{"id"', b"#####"))
    assert "is damaged" in alluvium.ingest("in", table, code=1)["log"]
    assert not exists(table)


def test_a_position_in_the_middle_of_a_member_waits_and_then_continues(alluvium, table, tmp_path):
    (tmp_path / "in").write_bytes(lines(numbered(0, 100)))
    alluvium.ingest("in", table)
    packed = gzip.compress(lines(numbered(0, 5000)))
    (tmp_path / "in").write_bytes(packed[: len(packed) // 2])
    report = alluvium.ingest("in", table)
    assert report["commits"] == 0 and "middle of its compressed data" in report["log"]
    (tmp_path / "in").write_bytes(packed)
    alluvium.ingest("in", table)
    assert ids(table) == list(range(5000))


@pytest.mark.parametrize("codec", CODECS)
def test_a_pipe_lands_the_members_before_a_damaged_one(alluvium, table, codec):
    parts = [records(20_000, 32_000), *(records(start, start + 1000) for start in range(32_000, 38_000, 1000))]
    sound = b"".join(map(CODECS[codec], parts))
    done = alluvium.run("ingest", "-", table, stdin=sound + damaged(CODECS[codec](records(10, 12_000))), code=1)
    assert ids(table) == list(range(20_000, 38_000))
    assert f"at byte {len(sound)} is damaged" in done.stderr


def test_a_signal_lands_all_of_a_pipes_whole_member(alluvium, table):
    process = alluvium.start("ingest", "-", table, "--flush-messages", 2000, bufsize=0)
    process.stdin.write(gzip.compress(records(0, 40_000)))
    wait_until(lambda: count(table))
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    assert (ids(table), letters(table)) == (list(range(40_000)), [])


def test_a_signal_names_the_unfinished_member_that_a_pipe_loses(alluvium, table):
    whole, packer = gzip.compress(records(0, 2)), zlib.compressobj(wbits=31)
    process = alluvium.start("ingest", "-", table, "--flush-interval", "50ms", bufsize=0)
    process.stdin.write(whole + packer.compress(records(2, 4)) + packer.flush(zlib.Z_SYNC_FLUSH))
    wait_until(lambda: count(table))
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1
    assert f"gzip member at byte {len(whole)}" in process.stderr.read().decode()
    assert ids(table) == [0, 1]


def test_zstd_with_no_checksum_flows_through_a_pipe(alluvium, table):
    process = alluvium.start("ingest", "-", table, "--flush-interval", "50ms", bufsize=0)
    packer = zstandard.ZstdCompressor(write_checksum=False).compressobj()
    process.stdin.write(packer.compress(records(0, 2)) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    assert wait_until(lambda: count(table)) == 2
    process.communicate(packer.compress(records(2, 3)) + packer.flush())
    assert (process.returncode, ids(table)) == (0, [0, 1, 2])
