import pytest

from probekit.cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `probekit ...` in an empty folder, checks its exit status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.out + printed.err

    return run
