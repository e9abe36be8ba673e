import numpy as np
import pytest

from examples import demo, transformer

TEXT = "Naïve café, line one.\nAnd line two.\n" * 60


@pytest.mark.long_running
def test_the_demo_trains_at_every_width(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    results = demo.main([str(tmp_path / "text"), "--steps", "20", "--plot", str(tmp_path / "plot.png")])
    assert all(result.validation < result.losses[0] / 2 for result in results.values())
    assert results["4-bit"].report.bytes < 0.14 * results["32-bit"].report.bytes
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_as_a_clean_one(tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline="\r\n")
    np.testing.assert_array_equal(transformer.read_text(tmp_path / "text"), list(TEXT.encode()))


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "No such file"), (b"", "0 bytes of text"), (TEXT.encode("cp1252"), "not UTF-8"), (b"a\0" * 999, "NUL")],
    ids=["missing", "empty", "cp1252", "binary"],
)
def test_a_bad_file_is_named(tmp_path, capsys, contents, message):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "text")])
    assert message in capsys.readouterr().err
