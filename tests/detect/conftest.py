import pytest

from fusedet.nets import fusions


@pytest.fixture(autouse=True)
def own_fusion_tables(monkeypatch):
    """What one test registers must not reach the next."""
    for table in ("_FUSIONS", "_OPTIONS", "BUILT_IN"):
        monkeypatch.setattr(fusions, table, getattr(fusions, table).copy())
