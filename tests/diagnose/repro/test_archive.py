"""A script's archive has what its entry point imports, wherever that lies, and little else."""

import io
import zipfile

from optrace.diagnose.repro.archive import make_archive


def test_the_archive_has_subpackages_and_nothing_that_records_or_reports():
    names = zipfile.ZipFile(io.BytesIO(make_archive())).namelist()
    assert "repro_lib/optrace/replay/checking/judging.py" in names
    assert "repro_lib/optrace_adapters/numpy.py" in names
    unwanted = ("/recording/", "/cli/", "/report/", "/prototxt/", "/distributed/", "/reduce/", "hook.py")
    assert [name for name in names if any(part in name for part in unwanted)] == []
