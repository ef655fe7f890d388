"""How `splatwear fit` parses config files and options."""

from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import yaml

from splatwear.cli.main import main
from tests.fixtures.text_variants import TEXT_VARIANTS
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

pytestmark = pytest.mark.usefixtures("non_ascii_working_directory")

OVERRIDES_YAML = "model:\n  init_args:\n    learning_rate: 0.0001\ntrainer:\n  max_steps: 20000\n"


def resolve_config(overrides_yaml, base_config="seamfix.yaml", *options):
    """Return the config that `fit --print_config` prints for `base_config`, a file of overrides and `options`."""
    path = Path("my overrides é.yaml").absolute()
    path.write_bytes(overrides_yaml.encode())
    with redirect_stdout(StringIO()) as stdout, pytest.raises(SystemExit, match=r"^0$"):
        main(["fit", "--config", base_config, "--config", str(path), *options, "--print_config"])
    return yaml.safe_load(stdout.getvalue())


def test_config_is_invariant_to_case_number_notation_and_text_formatting():
    expected = resolve_config(OVERRIDES_YAML)
    assert expected["model"]["init_args"]["learning_rate"] == 1e-4
    assert expected["trainer"]["max_steps"] == 20_000
    text = OVERRIDES_YAML.replace("0.0001", "1e-4").replace("20000", "2e4").title()
    for apply_variant in reversed(TEXT_VARIANTS.values()):
        text = apply_variant(text)
    assert resolve_config(text, "SeamFix.YAML") == expected


@pytest.mark.parametrize("text", ["Shirt: red", "#1 shirt", "- plain", "1e-4"], ids=["map", "comment", "list", "float"])
def test_string_option_with_yaml_syntax_remains_string(text):
    options = (f"--data.caption={text}", f"--trainer.logger.name={text}", "--model.loss={window: 64}")
    config = resolve_config("seed_everything: 3", "avatarvton.yaml", *options)
    assert config["data"]["init_args"]["caption"] == text
    assert config["trainer"]["logger"]["init_args"]["name"] == text
    assert config["seed_everything"] == 3
    assert config["model"]["init_args"]["loss"]["window"] == 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OVERRIDES_YAML.replace("learning", "lerning"), "lerning_rate"),
        (OVERRIDES_YAML.replace("max_steps", "max_step"), "'trainer' does not accept option 'max_step'"),
        (OVERRIDES_YAML.replace("20000", "many"), "max_steps.*many"),
        (OVERRIDES_YAML.replace("  max", "\tmax"), "line 5"),
        ("arbitrary text", "not a config"),
    ],
    ids=["unknown_model_key", "unknown_trainer_key", "wrong_type", "tab_indentation", "not_mapping"],
)
def test_config_error_is_one_line_with_file_name_and_cause(text, message):
    Path("overrides.yaml").write_text(text)
    with pytest.raises(SystemExit, match=rf"^splatwear: (?=.*overrides\.yaml).*{message}.*\Z"):
        main(["fit", "--config", "seamfix.yaml", "--config", "overrides.yaml"])


def test_config_error_names_every_user_file():
    Path("first.yaml").write_text(OVERRIDES_YAML.replace("max_steps", "max_step"))
    Path("second.yaml").write_text("seed_everything: 3")
    with pytest.raises(SystemExit, match=r"Correct it in first\.yaml or second\.yaml or the options"):
        main(["fit", "--config", "seamfix.yaml", "--config", "first.yaml", "--config", "second.yaml"])
