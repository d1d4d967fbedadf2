import re
import shlex

import pytest
from typer.main import get_command

from reslens.cli.main import app
from tests.released.usage import printed

COMMANDS = get_command(app).commands


def test_the_main_help_lists_each_command_once_and_run_first():
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", printed("--help"), re.MULTILINE)
    assert sorted(listed) == sorted(COMMANDS) and listed[0] == "run"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_each_option_once_and_ends_with_an_example_that_parses(name):
    command, text = COMMANDS[name], printed(f"{name} --help")
    options = [one for one in command.params if one.param_type_name == "option" and not one.hidden]
    shown = re.findall(r"^  (?:-[^h], )?(--[a-z-]+)", text, re.MULTILINE)
    assert sorted(shown) == sorted(option.opts[0] for option in options)

    program, example_of, *words = shlex.split(text.splitlines()[-1])
    assert (program, example_of) == ("reslens", name)
    assert not command.make_context(name, words).args


def test_the_help_of_run_opens_with_a_few_options():
    first_section = printed("run --help").partition("Options:")[2].partition("\n\n")[0]
    flags = re.findall(r"^  (--[a-z-]+)", first_section, re.MULTILINE)
    assert flags[:2] == ["--model", "--dataset"] and len(flags) <= 12
