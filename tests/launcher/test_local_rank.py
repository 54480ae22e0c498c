import pytest

from amp_shim.launcher.local_rank import with_rank

OLD, NEW = "--local_rank", "--local-rank"


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ([OLD], "data --fp16", f"{OLD}=3 data --fp16"),
        ([NEW], "", f"{NEW}=3"),
        ([OLD], f"{NEW}=3 data", f"{OLD}=3 data"),
        ([NEW], f"{OLD} 3", f"{NEW} 3"),
        ([OLD, NEW], f"{NEW}=3", f"{NEW}=3"),
        ([OLD], f"{OLD}=-1", f"{OLD}=-1"),
        ([OLD], f"-- {NEW}=0", f"{OLD}=3 -- {NEW}=0"),
        (["--rank"], f"{NEW}=3", f"{NEW}=3"),
    ],
)
def test_command_line(declared, given, expected):
    assert with_rank(given.split(), declared, "3") == expected.split()


PARSERS = {
    "argparse": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=-1)
        print(parser.parse_args().local_rank)
    """,
    "argparse in two stages": """
        import argparse
        _, rest = argparse.ArgumentParser().parse_known_args()
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", dest="gpu", type=int, default=-1)
        print(parser.parse_intermixed_args(rest).gpu)
    """,
    "click": """
        import click
        @click.command()
        @click.option("--local_rank", default=-1)
        def main(local_rank):
            print(local_rank)
        main()
    """,
    "absl": """
        from absl import app, flags
        flags.DEFINE_integer("local_rank", -1, "")
        app.run(lambda _: print(flags.FLAGS.local_rank))
    """,
}


@pytest.mark.parametrize("parser", PARSERS)
def test_script_gets_its_rank_from_either_launcher(project, parser):
    project.write({"train.py": PARSERS[parser]})
    runs = [
        project.hooked("train.py", LOCAL_RANK="1"),
        project.hooked("train.py", f"{NEW}=1", LOCAL_RANK="1"),
        project.hooked("train.py"),
    ]
    assert [run.stdout for run in runs] == ["1\n", "1\n", "-1\n"], [run.stderr for run in runs]


def test_a_variable_that_the_script_sets_is_not_a_rank(project):
    script = "\n        import os; os.environ['LOCAL_RANK'] = '0'" + PARSERS["argparse"]
    project.write({"train.py": script})
    assert project.hooked("train.py").stdout == "-1\n"
