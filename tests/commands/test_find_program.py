from proxy.commands.find_program import find_program


def test_on_windows_a_batch_file_in_the_project_is_not_the_agent(tmp_path, monkeypatch):
    (installed := tmp_path / "npm").mkdir()
    for file in (tmp_path / "claude.cmd", installed / "claude", installed / "claude.cmd"):
        file.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(installed))
    monkeypatch.setenv("PATHEXT", ".EXE;.CMD")
    assert find_program("claude", "win32") == str(installed / "claude.cmd")
    assert find_program("codex", "win32") is None
