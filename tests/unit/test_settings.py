import pytest

from rankwatch.model.errors import BadRequest
from rankwatch.model.settings import Settings
from rankwatch.sources.config import parse_settings
from support.machine import CHECKOUT

TEXT = "# für diesen Knoten\nplacement = false\n\nwarning_minutes = 45\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_reads_the_same_however_it_was_saved(encoding, newline):
    content = TEXT.replace("\n", newline).encode(encoding)
    assert parse_settings(content, "f") == Settings(placement=False, warning_minutes=45.0)


def test_no_break_spaces_of_a_web_page_are_spaces_outside_strings():
    content = "  placement = false \nmetrics_file = '/a b' # pasted".replace(" ", "\xa0").encode()
    assert parse_settings(content, "f") == Settings(placement=False, metrics_file="/a\xa0b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("placment = false", "unknown key 'placment'; did you mean placement?"),
        ("colour = 1", "the keys are placement, journal"),
        ("placement = 'no'", "cannot be 'no'; write placement = true or placement = false"),
        ("placement = False", "write placement = true or placement = false"),
        ("placement: false", "write placement = true"),
        ("sample_seconds = 0", "write a number from 0.1 to 60"),
        ("sample_seconds = true", "write a number"),
        ("sample_seconds = nan", "write a number"),
        ("sample_seconds = 0,5", "write a number"),
        ("[daemon]", "remove [daemon]"),
        ("journal = false", "journal is set twice"),
    ],
)
@pytest.mark.parametrize("ending", ["", "\n", "\r\n# more\r\n"])
def test_mistake_names_its_line_and_its_fix(line, message, ending):
    with pytest.raises(BadRequest) as refusal:
        parse_settings(f"# comment\njournal = true\n{line}{ending}".encode(), "config.toml")
    assert str(refusal.value).startswith("config.toml line 3: ")
    assert message in str(refusal.value)


def test_the_manual_shows_every_key_with_its_default():
    manual = (CHECKOUT / "docs/operating.md").read_text()
    example = manual.split("```toml\n")[1].split("```")[0]
    assert parse_settings(example.encode(), "manual") == Settings()
    assert all(f"\n{key} = " in f"\n{example}" for key in vars(Settings()))
