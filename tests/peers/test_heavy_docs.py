import pytest

from tests import pages


@pytest.mark.parametrize("page", pages.pages(heavy=True))
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page, monkeypatch)
