from codemods.program.project import Project


def test_each_search_gives_all_matches_however_far_an_earlier_one_went(tmp_path):
    paths = [tmp_path / f"{name}.py" for name in "abcd"]
    for path, text in zip(paths, ["word", "other", "a_word", "word"], strict=True):
        path.write_text(text)
    project = Project(tmp_path, paths, lambda root: paths)
    a, b, c, d = paths
    first = project.search("word")
    assert next(first) == a
    assert list(project.search("word")) == [a, c, d]
    assert list(first) == [c, d]
    assert list(project.search(r"\bword")) == [a, d]
    project.update(project.source(b).with_text("word"))
    assert list(project.search("word")) == paths
